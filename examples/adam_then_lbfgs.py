"""An Equinox network learns a curve: Adam gets near on mini-batches, and L-BFGS polishes."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxopt_lectures as jl


def squared_error(params: eqx.Module, example: Any, static: eqx.Module) -> jax.Array:
    t, y = example
    return (eqx.combine(params, static)(t) - y) ** 2


def main() -> tuple[float, float]:
    t = jnp.linspace(-2, 2, 256)
    network = eqx.nn.MLP("scalar", "scalar", 16, 2, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(network, eqx.is_array)

    problem = jl.FiniteSum(squared_error, (t, jnp.sin(3 * t) * jnp.exp(-t / 2)), args=(static,))
    chain = jl.Chain(jl.Optax(optax.adam(0.01), 32, epochs=100), jl.LBFGS(max_steps=2000))
    result = jl.solve(problem, params, chain, key=jax.random.key(1))

    after_adam = result.state.states[0].value
    print(f"Mean squared error: {after_adam:.1e} after Adam, {result.value:.1e} after L-BFGS.")
    return float(after_adam), float(result.value)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
