"""A batch of many minutes, to be interrupted. It says when it is under way, and when it stops."""

import signal
import sys
import threading
import time

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxopt_lectures as jl


def cost(x, data, inner_steps):
    count = lax.while_loop(lambda n: n < inner_steps, lambda n: n + 1.0, 0.0)
    return jnp.mean(jnp.cosh(x - data)) + count


def announce():
    while not any(
        thread.name.startswith(("ThreadPool", "jaxopt")) for thread in threading.enumerate()
    ):
        time.sleep(0.05)
    print("going", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    problem = jl.Objective(cost, (np.linspace(-1, 1, 200_000), float(sys.argv[2])))
    threading.Thread(target=announce, daemon=True).start()
    try:
        jl.solve_batch(problem, jl.each(np.full(2**17, 3.0)), engine=sys.argv[1])
    except KeyboardInterrupt:
        print("stopped", flush=True)
