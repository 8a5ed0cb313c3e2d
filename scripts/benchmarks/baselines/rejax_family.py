"""rejax's TD3 or SAC under `vmap`. Prints critic updates a second for each input line.

    rejax_family.py ALGORITHM MEMBERS HIDDEN BATCH CAPACITY UPDATES

It needs an environment of its own: `pip install rejax gymnax==0.0.9`.
"""

import sys
import time

import jax
import rejax


def rate(algorithm, members, hidden, batch, capacity, updates):
    if algorithm == "td3":
        if hidden != 64:
            sys.exit("rejax's TD3 has a fixed width of 64.")
        networks = {name: {"activation": "relu"} for name in ("actor_kwargs", "critic_kwargs")}
    else:
        networks = {"hidden_layer_sizes": (hidden, hidden)}
    agent = rejax.get_algo(algorithm).create(
        env="Pendulum-v1",
        total_timesteps=updates,
        eval_freq=updates,
        skip_initial_evaluation=True,
        batch_size=batch,
        buffer_size=capacity,
        fill_buffer=0,
        **networks,
    )
    agent = agent.replace(eval_callback=lambda *_: ())

    def advance(state):
        return agent.train(train_state=state)[0]

    state = jax.jit(jax.vmap(agent.init_state))(jax.random.split(jax.random.PRNGKey(0), members))
    run = jax.jit(jax.vmap(advance), donate_argnums=0)
    state = run(state)  # The first call changes its weak types, so the second compiles too.
    for _ in sys.stdin:
        start = time.perf_counter()
        state = jax.block_until_ready(run(state))
        print(members * updates / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    rate(sys.argv[1], *map(int, sys.argv[2:]))
