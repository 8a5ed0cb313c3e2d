"""Training one agent: acting, storing transitions, updating and evaluating."""
