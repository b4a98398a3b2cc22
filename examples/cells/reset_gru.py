"""A GRU policy whose rows reset in mid-sequence, as when episodes end at different times in a rollout.

A cue is shown on the first step of an episode only, and each action that repeats it earns 1. The policy
learns from the actions and rewards of a player who acts at random.
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

ACTIONS = 4


def weights(rng, H=64):
    return draw(rng, wx=(ACTIONS, 3 * H), wh=(H, 3 * H), b=3 * H, policy=(H, ACTIONS))


def batch(rng, T=128, B=16):
    """Returns observations (T, B, ACTIONS); and episode starts, random actions and rewards, each (T, B)."""
    starts = rng.random((T, B)) < 0.05
    starts[0] = True
    began = np.maximum.accumulate(np.arange(T)[:, None] * starts)
    cues = np.take_along_axis(rng.integers(ACTIONS, size=(T, B)), began, axis=0)
    observations = np.eye(ACTIONS, dtype=np.float32)[cues] * starts[..., None]
    actions = rng.integers(ACTIONS, size=(T, B))
    return observations, starts, actions, (actions == cues).astype(np.float32)


def policy(p, observations, starts):
    """The logits of each action, (T, B, ACTIONS)."""

    def step(h, inputs):
        x, start = inputs
        h = np.where(start[:, None], 0, h)  # neither the state nor its gradient crosses into another episode
        xr, xz, xn = np.split(x @ p["wx"] + p["b"], 3, axis=-1)
        hr, hz, hn = np.split(h @ p["wh"], 3, axis=-1)
        z = lg.sigmoid(xz + hz)
        h = z * h + (1 - z) * np.tanh(xn + lg.sigmoid(xr + hr) * hn)
        return h, h @ p["policy"]

    h = np.zeros((starts.shape[1], len(p["wh"])), observations.dtype)
    return lg.scan(step, h, (observations, starts))[1]


def loss(p, observations, starts, actions, rewards):
    """The negative of the policy's expected reward, estimated by importance sampling."""
    chances = np.exp(-lg.cross_entropy(policy(p, observations, starts), actions))
    return -np.mean(ACTIONS * chances * rewards)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=100, lr=0.01)
    reward = -loss(p, *batch(rng, B=512))
    print(f"estimated reward for a step {reward:.2f}; chance earns {1 / ACTIONS} and the best policy 1")
    return reward


if __name__ == "__main__":
    main()
