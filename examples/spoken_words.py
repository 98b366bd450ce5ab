"""Classifies sequences with one left-to-right hidden Markov model for each class.

The synthetic words have the same three sounds in different orders, at varying speeds.

Usage: python examples/spoken_words.py [picture.png]
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

SOUNDS = {"a": [2.0, 0.0], "i": [-1.0, 1.5], "u": [-1.0, -1.5]}
WORDS = ["aiu", "aui", "iau"]
STEPS = 45


def speak(word: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Recordings padded to `STEPS` frames, and their lengths."""
    ends = np.cumsum(rng.integers(4, 16, (count, 3)), axis=1)
    sound = np.sum(np.arange(STEPS)[:, None] >= ends[:, None, :2], axis=2)
    return rng.normal(np.array([SOUNDS[letter] for letter in word])[sound]), ends[:, 2]


def main(picture: str = "spoken_words.png") -> float:
    rng, models = np.random.default_rng(0), []
    for word in WORDS:
        frames, lengths = speak(word, 30, rng)
        problem = jl.em.HiddenMarkov(frames, 3, lengths=lengths)
        models.append(jl.solve(problem, problem.initial(left_to_right=True), tol=1e-6).x)

    figure, right = Figure(figsize=(9, 3), layout="constrained"), []
    for index, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        frames, lengths = speak(WORDS[index], 100, rng)
        scores = [problem.posterior(x, frames, lengths=lengths).log_likelihood for x in models]
        right.append(np.argmax(scores, axis=0) == index)
        path = problem.viterbi(models[index], frames, lengths=lengths)[0, : lengths[0]]
        axes.set_prop_cycle(color=["tab:blue", "tab:orange"])
        axes.plot(frames[0, : lengths[0]], ".")
        axes.plot(models[index].emission.means[path], drawstyle="steps-mid")
        axes.set(title=f"“{WORDS[index]}” along its likeliest path", xlabel="frame")
    figure.savefig(picture)
    print(f"{np.mean(right):.1%} of the new recordings are recognised.")
    return float(np.mean(right))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
