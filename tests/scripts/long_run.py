"""A run of many seconds, to be killed or interrupted. It says when it is under way."""

import signal
import sys

import jax.numpy as jnp
import optax

import jaxopt_lectures as jl


def solve(steps, **keywords):
    solver = jl.Optax(optax.adam(1e-10), max_steps=steps)
    return jl.minimize(
        lambda x: jnp.sum(jnp.sin(x) ** 2), jnp.linspace(0, 1, 500), solver, **keywords
    )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    solve(int(sys.argv[1]), checkpoint=sys.argv[2], callback=lambda _: print("going", flush=True))
