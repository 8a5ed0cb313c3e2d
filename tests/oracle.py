"""The DDPG family in float64 NumPy, with finite differences for gradients."""

import numpy as np
from scipy import special, stats

LOW, HIGH = np.array([0.0, -5.0, 2.0]), np.array([1.0, 20.0, 2.0])
FREE = HIGH > LOW


def relu(x):
    return np.maximum(x, 0)


def layer_norm(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)


def network(kind, p, x, action=None):
    def layer(number, x):
        return x @ p[f"W{number}"] + p[f"b{number}"]

    if kind == "paper":
        return layer(3, relu(layer(2, relu(layer(1, x))) + action @ p["W2a"]))
    x, last = (x if action is None else np.hstack([x, action])), len(p) // 2
    if kind == "residual":
        x = layer(1, x)
        for number in range(2, last, 2):
            x = x + layer(number + 1, relu(layer(number, layer_norm(x))))
        return layer(last, layer_norm(x))
    for number in range(1, last):
        x = relu(layer_norm(layer(number, x)) if kind == "layer_norm" else layer(number, x))
    return layer(last, x)


def project(values, chances, support):
    """Algorithm 1 of Bellemare et al. 2017."""
    result = np.zeros((len(values), len(support)))
    for (row, j), value in np.ndenumerate(np.clip(values, support[0], support[-1])):
        place = min((value - support[0]) / (support[1] - support[0]), len(support) - 1)
        below, above = int(np.floor(place)), int(np.ceil(place))
        result[row, below] += chances[row, j] * (above - place if above > below else 1)
        result[row, above] += chances[row, j] * (place - below)
    return result


class Adam:
    """Over a list of dicts of arrays."""

    def __init__(self, weights, targets, beta1=0.9):
        self.weights, self.targets, self.steps, self.beta1 = weights, targets, 0, beta1
        self.mean, self.square = ([dict.fromkeys(own, 0) for own in weights] for _ in range(2))

    def gradient(self, loss, array):
        gradient = np.zeros_like(array)
        for index, value in np.ndenumerate(array):
            array[index] = value + 1e-6
            up = loss()
            array[index] = value - 1e-6
            gradient[index], array[index] = (up - loss()) / 2e-6, value
        return gradient

    def descend(self, loss, rate, clip=None, decay=None):
        self.steps, beta1 = self.steps + 1, self.beta1
        gradients = [{k: self.gradient(loss, x) for k, x in own.items()} for own in self.weights]
        norm = np.sqrt(sum(np.sum(x**2) for own in gradients for x in own.values()))
        for i, own in enumerate(gradients):
            for name, gradient in own.items():
                gradient = gradient * min(1, (clip or np.inf) / norm)
                mean = self.mean[i][name] = beta1 * self.mean[i][name] + (1 - beta1) * gradient
                square = self.square[i][name] = 0.999 * self.square[i][name] + 0.001 * gradient**2
                size = np.sqrt(square / (1 - 0.999**self.steps)) + 1e-8
                step = mean / (1 - beta1**self.steps) / size + (decay or 0) * self.weights[i][name]
                self.weights[i][name] -= rate * step

    def follow(self, tau):
        for weights, target in zip(self.weights, self.targets, strict=False):
            for name in target:
                target[name] = (1 - tau) * target[name] + tau * weights[name]


class Learner:
    def __init__(self, config, actor, critics, seen):
        self.config, self.actor, self.critics, self.seen = config, actor, critics, seen
        self.log_alpha = Adam([{"x": np.zeros(1)}], [])
        self.unit = 1.0
        if config.reward_scale is not None:
            self.unit = np.sqrt(np.mean(seen.reward**2)) / config.reward_scale
        if config.atoms:
            ends = config.value_min, config.value_max
            if config.value_min is None:  # One step has been seen, so returns are rewards.
                ends = 1.25 * min(seen.reward.min(), 0), 1.25 * max(seen.reward.max(), 0)
            self.support = np.linspace(*ends, config.atoms) / self.unit

    @property
    def alpha(self):
        return (self.config.temperature or 0) * np.exp(self.log_alpha.weights[0]["x"][0])

    def act(self, weights, s, noise):
        """The action, the mean before tanh, and the log-density."""
        kind = "residual" if self.config.architecture == "residual" else "plain"
        output = network(kind, weights, s)
        if self.config.temperature is None:
            return FREE * np.tanh(output), output, 0
        mean, deviation = output[:, :3], np.exp(np.clip(output[:, 3:], -20, 2))
        u = mean + deviation * noise
        log_density = stats.norm.logpdf(u, mean, deviation) + 2 * np.log(np.cosh(u))
        return FREE * np.tanh(u), mean, log_density[:, FREE].sum(1)

    def outputs(self, critics, s, a):
        return np.array([network(self.config.architecture, p, s, a) for p in critics])

    def values(self, outputs):
        return special.softmax(outputs, 2) @ self.support if self.config.atoms else outputs[..., 0]

    def clipped_noise(self, action, normal):
        """What DrQ-v2 adds to an action. It counts as a constant."""
        limit = self.config.update_noise_clip
        noise = np.clip(self.config.noise_scale * normal, -limit, limit)
        return FREE * np.clip(action + noise, -1, 1) - action

    def target(self, batch, s2):
        c = self.config
        weights = (self.actor.targets or self.actor.weights)[0]
        a2, _, log_density = self.act(weights, s2, batch.noise[0])
        if c.target_noise is not None:
            noise = np.clip(
                c.target_noise * batch.noise[0], -c.target_noise_clip, c.target_noise_clip
            )
            a2 = FREE * np.clip(a2 + noise, -1, 1)
        if c.update_noise_clip is not None:
            a2 = a2 + self.clipped_noise(a2, batch.noise[0])
        outputs = self.outputs(self.critics.targets or self.critics.weights, s2, a2)
        r = batch.reward / self.unit - batch.discount * self.alpha * log_density
        if not c.atoms:
            return r + batch.discount * reduce(self.values(outputs), c.target_reduction)
        chances = special.softmax(outputs, 2)
        if c.target_reduction == "min":
            chances = chances[self.values(outputs).argmin(0), np.arange(len(r))]
        else:
            chances = reduce(chances, c.target_reduction)
        return project(r[:, None] + np.outer(batch.discount, self.support), chances, self.support)

    def update(self, batch, step):
        """Returns both losses as they were before it, and each transition's error."""
        c, s, s2 = self.config, batch.obs, batch.next_obs
        if c.normalize_observations:
            s, s2 = ((x - self.seen.obs.mean(0)) / self.seen.obs.std(0) for x in (s, s2))
        a, y = (
            (2 * batch.action - LOW - HIGH) / np.where(FREE, HIGH - LOW, 1),
            self.target(batch, s2),
        )

        def errors():
            outputs = self.outputs(self.critics.weights, s, a)
            if c.atoms:
                return -(y * special.log_softmax(outputs, 2)).sum(2)
            return abs(outputs[..., 0] - y)

        def critic_loss():
            each = errors() ** (1 if c.atoms else 2)
            return np.mean(batch.weight * batch.importance * each.sum(0))

        added = 0
        if c.update_noise_clip is not None:
            added = self.clipped_noise(self.act(self.actor.weights[0], s, 0)[0], batch.noise[1])

        def actor_loss():
            action, mean, log_density = self.act(self.actor.weights[0], s, batch.noise[1])
            action = action + added
            q = reduce(
                self.values(self.outputs(self.critics.weights, s, action)), c.actor_reduction
            )
            penalty = (c.saturation_penalty or 0) * np.mean(mean**2, 1)
            return np.mean(batch.weight * (self.alpha * log_density + penalty - q))

        before = critic_loss(), actor_loss(), errors().mean(0)
        self.critics.descend(critic_loss, c.critic_lr, c.gradient_clip, c.weight_decay)
        if step % c.policy_delay == 0:
            log_density = self.act(self.actor.weights[0], s, batch.noise[1])[2]
            self.actor.descend(actor_loss, c.actor_lr, c.gradient_clip, c.weight_decay)
            if c.temperature is not None:
                gap = np.mean(batch.weight * (log_density + c.target_entropy * FREE.sum()))
                x = self.log_alpha.weights[0]["x"]
                self.log_alpha.descend(lambda: -x[0] * gap, c.temperature_lr)
            self.actor.follow(c.tau)
            self.critics.follow(c.tau)
        return before


def reduce(values, how):
    return {"min": values.min(0), "mean": values.mean(0), "first": values[0]}[how]
