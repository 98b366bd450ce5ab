"""A run resumes to the same bits, and a checkpoint that does not fit is refused and left alone."""

import functools
import itertools
import json
import shutil
import signal
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures.drivers import observed
from jaxopt_lectures.drivers.checkpoints import archive, fields, manager
from jaxopt_lectures.drivers.observer import Observer
from tests.helpers import ROOT, assert_close, assert_solved, launch, rosenbrock
from tests.scripts import long_run

FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_1 = FIXTURES / "format_1"
PROBLEM, START = jl.Objective(rosenbrock, 100.0), np.array([-1.2, 1.0])


@pytest.fixture(autouse=True)
def _saving_is_free(monkeypatch):
    monkeypatch.setattr(manager, "_SHARE", np.inf)


class Crash(Exception):
    pass


def crash(state):
    raise Crash


def assert_same_bits(a, b):
    jax.tree.map(lambda p, q: np.testing.assert_array_equal(p, q, strict=True), a, b)


def interrupted(run, folder, step):
    """The result of a run that crashes at `step` and is run again, and the steps then seen."""
    with pytest.raises(Crash):
        run(checkpoint=folder, callback=crash, callback_every=step)
    seen = []
    result = run(
        checkpoint=folder, callback=lambda s: seen.append(s.num_steps.max()), callback_every=1
    )
    return result, seen


ROWS = np.random.default_rng(0).normal(size=(50, 2))
FITTING = jl.FiniteSum(lambda x, row: jnp.sum((x["w"] - row) ** 2), ROWS)
RUNS = {
    "BFGS": lambda **k: jl.solve(PROBLEM, START, jl.BFGS(max_steps=99), history="x", **k),
    "batch": lambda **k: jl.multistart(PROBLEM, ROWS[:5], **k),
    "training": lambda **k: (
        jl.solve(
            FITTING,
            {"w": jnp.zeros(2, jnp.bfloat16)},
            jl.Chain(jl.Optax(optax.adam(0.1), 8, epochs=2), jl.Optax(optax.sgd(0.1), max_steps=3)),
            key=jax.random.key(0),
            **k,
        ).x
    ),
    "evolution": lambda **k: jl.minimize(
        jnp.sum, None, jl.GeneticAlgorithm(jl.genomes.Bits(30), population=20, max_steps=9), **k
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_bits(name, tmp_path):
    result, seen = interrupted(RUNS[name], tmp_path, 4)
    assert seen[0] == 5
    assert_same_bits(result, RUNS[name]())
    assert_same_bits(result, RUNS[name](checkpoint=tmp_path))


def die_after(monkeypatch, is_last):
    """Crash once a file has been written for which `is_last(name, first solve)` holds."""
    write = archive.write

    def dying(path, header, fields):
        write(path, header, fields)
        if is_last(path.name, header["first"]):
            raise Crash

    monkeypatch.setattr(archive, "write", dying)


@pytest.mark.parametrize("at_once", [0, 2])
@pytest.mark.parametrize("every", [4, 10**6])
def test_a_batch_resumes_in_a_later_sub_batch(at_once, every, tmp_path, monkeypatch):
    monkeypatch.setattr(observed, "_SUB_BATCH_SOLVES", 2)
    monkeypatch.setattr(observed, "_how_many_at_once", lambda *_: at_once)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        die_after(patch, lambda _, first: first == 4)
        jl.multistart(PROBLEM, ROWS[:7], threads=1, checkpoint=tmp_path, callback_every=every)
    before = {name: file for name, file in contents(tmp_path).items() if "ended" in name}
    resumed = jl.multistart(PROBLEM, ROWS[:7], checkpoint=tmp_path)
    assert_same_bits(resumed, jl.multistart(PROBLEM, ROWS[:7]))
    assert len(before) >= 2 and before.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.glob("ended-*"))) <= 4  # No solve has been stored twice.


def test_a_killed_process_resumes(tmp_path):
    with launch("long_run", 20_000, tmp_path, devices=1) as process:
        assert process.stdout.readline() == "going\n"
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert 0 < archive.read(tmp_path / archive.NAME)[1]["num_steps"][0] < 20_000
    (tmp_path / "checkpoint.npz.partial").write_bytes(b"PK half a file")
    assert_same_bits(long_run.solve(20_000, checkpoint=tmp_path), long_run.solve(20_000))


def in_pairs(**keywords):
    return jl.solve_batch(PROBLEM, jl.each(ROWS[:8]), threads=1, **keywords)


@pytest.fixture
def _pairs(monkeypatch):
    monkeypatch.setattr(observed, "_SUB_BATCH_SOLVES", 2)
    monkeypatch.setattr(observed, "_how_many_at_once", lambda *_: 0)


def contents(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.usefixtures("_pairs")
def test_a_batch_that_dies_before_any_write_resumes(tmp_path, monkeypatch):
    expected, write = in_pairs(), archive.write

    def dying(path, header, fields):
        if next(writes) >= last:
            path.with_name("checkpoint.npz.partial").write_bytes(b"PK half a file")
            raise Crash
        write(path, header, fields)

    for last in range(8):  # Each of four sub-batches is saved once, and then appended.
        folder, writes = tmp_path / str(last), itertools.count()
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(archive, "write", dying)
            patch.setattr(Observer, "is_due", lambda _, state, span: span.origin == 0)
            in_pairs(checkpoint=folder)
        assert_same_bits(in_pairs(checkpoint=folder), expected)
        assert len(list(folder.glob("ended-*"))) == 4


@pytest.mark.usefixtures("_pairs")
def test_only_the_solves_of_a_lost_part_are_run_again(tmp_path):
    expected = in_pairs(checkpoint=tmp_path)
    missing, damaged, whole, _ = sorted(tmp_path.glob("ended-*"))
    before = contents(tmp_path)
    missing.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-99])
    with pytest.warns(UserWarning, match="solves (0 to 1|2 to 3) .* are run again") as warned:
        assert_same_bits(in_pairs(checkpoint=tmp_path), expected)
    assert len(warned) == 2 and contents(tmp_path)[whole.name] == before[whole.name]
    assert archive.read(missing) and archive.read(damaged)


@pytest.mark.usefixtures("_pairs")
def test_a_part_that_a_callback_stops_goes_on(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        die_after(patch, lambda name, first: name == archive.NAME and first == 2)
        in_pairs(checkpoint=tmp_path)
    stopped = in_pairs(checkpoint=tmp_path, callback=lambda _: True)
    assert np.all(stopped.status[2:] == jl.Status.FINISHED)
    assert_same_bits(in_pairs(checkpoint=tmp_path), in_pairs())


@pytest.mark.usefixtures("_pairs")
def test_a_finished_run_neither_writes_nor_locks(tmp_path):
    expected = in_pairs(checkpoint=tmp_path)
    with archive.locked(tmp_path):
        before = contents(tmp_path)
        assert_same_bits(in_pairs(checkpoint=tmp_path), expected)
        assert contents(tmp_path) == before


def test_solves_that_had_ended_keep_their_results_under_another_layout(tmp_path, monkeypatch):
    problem = jl.Objective(rosenbrock, 100.0, ineq=lambda x, _: x @ x - 1)
    starts, solver = jl.each(np.array([[0.786, 0.618], START])), jl.QuadraticPenalty()
    run = functools.partial(jl.solve_batch, problem, starts, solver, keep_state=True)
    whole = run()
    early, late = np.argsort(whole.num_steps)
    run(checkpoint=tmp_path, callback=lambda _: True, callback_every=int(whole.num_steps[early]))
    monkeypatch.setattr(fields, "layout_of", lambda _: "another")
    for _ in range(2):  # The second time, both have ended and the layout is the same.
        result = run(checkpoint=tmp_path)
        rows = (jax.tree.map(lambda a: a[early], replace(r, state=None)) for r in (result, whole))
        assert_same_bits(*rows)
        assert result.success[late] and result.num_steps[late] > whole.num_steps[early]
        assert_close(result.x[late], whole.x[late], 1e-5)


def test_a_warm_start_is_known_by_its_point_alone(tmp_path):
    """Its state changes with the release."""
    run = functools.partial(jl.solve, PROBLEM, solver=jl.BFGS(), checkpoint=tmp_path)
    early = jl.solve(PROBLEM, START, jl.BFGS(), callback=lambda _: True)
    expected = run(early)
    assert_same_bits(run(replace(early, state=None)), expected)
    with pytest.raises(jl.CheckpointError, match="another x0"):
        run(replace(early, x=-START))


def test_a_large_array_is_stored_once(tmp_path):
    start = np.linspace(0, 1, 50_000)
    jl.minimize(jnp.sum, start, jl.Optax(optax.adam(0.1), max_steps=2), checkpoint=tmp_path)
    # The start, x, the gradient, and Adam's two moments.
    assert (tmp_path / archive.NAME).stat().st_size < 5.5 * start.nbytes


def test_an_interrupt_ends_a_run_that_would_take_hours(tmp_path):
    with launch("long_run", 2_000_000_000, tmp_path, devices=1) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


def steep(coefficient):
    return jl.Objective(lambda x, _: rosenbrock(x, coefficient), 100.0)


@pytest.mark.parametrize(
    ("problem", "x0", "solver", "message"),
    [
        (jl.Objective(rosenbrock, 99.0), START, jl.BFGS(), r"problem: `problem.args\[0\]` was 100"),
        (steep(99.0), START, jl.BFGS(), "another problem: a function in it gives other values"),
        (jl.Objective(rosenbrock, 100.0, bounds=jl.Bounds(-5, 5)), START, jl.BFGS(), "bounds"),
        (PROBLEM, -START, jl.BFGS(), "another x0"),
        (PROBLEM, START, jl.DFP(), "another solver: `solver` was BFGS, and is now DFP"),
        (PROBLEM, START, jl.BFGS(tol=1e-3), "`solver.tol` was not set"),
    ],
)
def test_another_runs_checkpoint_is_refused(problem, x0, solver, message, tmp_path):
    jl.solve(PROBLEM, START, jl.BFGS(), checkpoint=tmp_path)
    before = (tmp_path / archive.NAME).read_bytes()
    with pytest.raises(jl.CheckpointError, match=message):
        jl.solve(problem, x0, solver, checkpoint=tmp_path)
    assert (tmp_path / archive.NAME).read_bytes() == before


def test_a_function_that_differs_only_in_later_solves_is_refused(tmp_path):
    def sweep(weight):
        problem = jl.Objective(lambda x, a: (x - weight * a) ** 2, jl.each([0.0, 1, 2]))
        return jl.solve_batch(problem, 1.0, checkpoint=tmp_path)

    sweep(np.float64(1))
    with pytest.raises(jl.CheckpointError, match="another problem"):
        sweep(np.float64(5))


def test_another_learning_rate_is_refused(tmp_path):
    jl.solve(PROBLEM, START, jl.Optax(optax.adam(0.1), max_steps=5), checkpoint=tmp_path)
    with pytest.raises(jl.CheckpointError, match="another solver"):
        jl.solve(PROBLEM, START, jl.Optax(optax.adam(0.2), max_steps=5), checkpoint=tmp_path)


def wells(x):
    return jnp.sum((x**2 - 1) ** 2)


def with_a_dip(x):
    """The same as `wells` at 3 and at its minima."""
    return wells(x) - 50 * jnp.sum(jnp.maximum(0, 0.8 - abs(x - 2)) ** 2)


def test_changed_code_is_refused_though_its_values_are_the_same(tmp_path, monkeypatch):
    first = jl.minimize(wells, np.array([3.0]), checkpoint=tmp_path)
    with pytest.raises(jl.CheckpointError, match="the code of a function in it has changed"):
        jl.minimize(with_a_dip, np.array([3.0]), checkpoint=tmp_path)
    renamed = jl.minimize(lambda y: wells(y), np.array([3.0]), checkpoint=tmp_path)
    assert_same_bits(renamed, first)
    monkeypatch.setattr(jax, "__version__", "another")  # Which may trace the same code otherwise.
    assert jl.minimize(with_a_dip, np.array([3.0]), checkpoint=tmp_path).x == first.x


def test_a_schedule_that_differs_only_later_is_refused(tmp_path):
    def run(boundary):
        rate = optax.piecewise_constant_schedule(1e-3, {boundary: 0.1})
        jl.solve(PROBLEM, START, jl.Optax(optax.sgd(rate), max_steps=20), checkpoint=tmp_path)

    run(10)
    with pytest.raises(jl.CheckpointError, match="code"):
        run(11)


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    whole, path = (FORMAT_1 / "single" / archive.NAME).read_bytes(), tmp_path / archive.NAME
    expected, refused = archive.read(FORMAT_1 / "single" / archive.NAME), 0
    for place in range(0, len(whole), 37):
        flipped = whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            try:
                found = archive.read(path)
            except jl.CheckpointError as error:
                assert str(path) in str(error) and "damaged" in str(error)
                refused += 1
            else:
                assert found[0] == expected[0]
                assert_same_bits(found[1], expected[1])
    assert refused > len(whole) / 37


def test_a_later_format_is_refused(tmp_path):
    np.savez(
        tmp_path / archive.NAME, header=np.frombuffer(json.dumps({"format": 99}).encode(), "u1")
    )
    with pytest.raises(jl.CheckpointError, match="has format 99"):
        jl.solve(PROBLEM, START, checkpoint=tmp_path)


STORED = {
    "single": lambda **k: jl.solve(PROBLEM, START, jl.BFGS(), **k),
    "batch": lambda **k: jl.solve_batch(
        PROBLEM, jl.each(np.stack([START, -START])), jl.BFGS(), **k
    ),
}


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_still_opens(version, name, tmp_path):
    """These files were saved at step 10. Never write them anew: migrate them."""
    folder, seen = shutil.copytree(FIXTURES / f"format_{version}" / name, tmp_path / name), []
    result = STORED[name](checkpoint=folder, callback=seen.append, callback_every=1)
    assert np.all(seen[0].num_steps == 11)
    assert_solved(result, np.ones_like(result.x))
    assert archive.read(folder / archive.NAME)[0]["format"] == archive.FORMAT


def test_it_cannot_be_traced(tmp_path):
    with pytest.raises(TypeError, match="cannot work under `jit`"):
        jax.jit(lambda x: jl.solve(PROBLEM, x, checkpoint=tmp_path).x)(START)


def test_a_change_of_captured_data_is_noticed(tmp_path):
    def run(table):
        problem = jl.Objective(lambda x, i: (x - table[i]) ** 2, args=(jl.each(np.arange(99)),))
        return jl.solve_batch(problem, 0.0, checkpoint=tmp_path)

    run(jnp.arange(99.0))
    with pytest.raises(jl.CheckpointError, match="closes over"):
        run(jnp.arange(99.0).at[5].set(-77))


def test_captured_arrays_that_change_places_are_noticed(tmp_path):
    def run(near, far):
        fun = lambda x: jnp.where(x < 9, (x - near[0]) ** 2, far[0] * near[1])  # noqa: E731
        jl.minimize(fun, 0.0, checkpoint=tmp_path)

    run(jnp.array([1.0, 2]), jnp.array([1.0, 3]))
    with pytest.raises(jl.CheckpointError, match="code"):
        run(jnp.array([1.0, 3]), jnp.array([1.0, 2]))


def test_a_second_run_on_one_folder_is_refused(tmp_path):
    with archive.locked(tmp_path), pytest.raises(jl.CheckpointError, match="Another run"):
        jl.solve(PROBLEM, START, checkpoint=tmp_path)


def test_a_history_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="GiB"):
        jl.minimize(jnp.sum, np.zeros(10**6), jl.LBFGS(max_steps=10**8), history="x")


@pytest.mark.parametrize(
    ("name", "optimizer", "dtype"),
    [
        ("bfloat16", optax.adam(0.1), jnp.bfloat16),
        ("schedule_free", optax.contrib.schedule_free_adamw(0.1), jnp.float32),
    ],
)
def test_training_of_format_1_gets_master_weights(name, optimizer, dtype, tmp_path):
    """Release 72aaf26 saved these after two steps."""
    shutil.copy(FORMAT_1 / "training" / f"{name}.npz", tmp_path / "checkpoint.npz")
    problem, seen = jl.Objective(lambda w: jnp.sum((w - 2) ** 2)), []
    starts, solver = jl.each(jnp.zeros((2, 3), dtype)), jl.Optax(optimizer, epochs=500)
    result = jl.solve_batch(problem, starts, solver, checkpoint=tmp_path, callback=seen.append)
    assert np.all(seen[0].num_steps == 3) and np.all(abs(result.x - 2) < 0.02)
