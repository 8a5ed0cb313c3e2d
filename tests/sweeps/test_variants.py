"""Named variants, and settings that differ by environment."""

import csv
import html
import json
import shlex
import shutil
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sweeps.test_cluster import job
from toys import TINY, Slider, assert_same_bits, assert_same_runs, contents, sweep

import ddpg_jax as dj
from ddpg_jax.cli import _parse, main, printing, sweepfile
from ddpg_jax.config.presets import PRESETS
from ddpg_jax.config.settings import nearest_preset
from ddpg_jax.results import report
from ddpg_jax.results.report.findings import rerun
from ddpg_jax.runs.plan import Plan
from ddpg_jax.runs.storage.manifest import Manifest
from ddpg_jax.runs.storage.results import Results, rows_of
from ddpg_jax.sweeps.sweep import _parse_arguments
from ddpg_jax.sweeps.tracking import Curves

# With a buffer that every run fills, runs of any length share one compiled program.
BASE = TINY.replace(buffer_size=400)
ENVS = {"near": Slider(), "far": Slider()}
PER_ENV = {"far": {"steps": 600, "noise_scale": 0.3}}
VARIANTS = {"ours": BASE.replace(tau=0.2), "base": {}}
HOSTILE = "=1+1</text><script>x</script>$\\frac$ [red]日本"
SAC, TD3 = dj.Config.preset("sac"), dj.Config.preset("td3")


def weighted(weights, config, state, batch):
    loss, info = dj.losses.critic_loss(weights, config, state, batch)
    return config.extra["beta"] * loss, info


def doubled(weights, config, state, batch):
    loss, info = dj.losses.critic_loss(weights, config, state, batch)
    return 2 * loss, info


class Linear(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, obs):
        return self.gain * nn.Dense(1)(obs)


def planned(config, variants, space=None, per_env=None):
    space = {"variant": variants} | (space or {})
    search = {"trials": 2} if any(isinstance(x, dict) for x in [*space.values()][1:]) else None
    return _parse_arguments(ENVS, config, space, 1, search, per_env)[1]


@pytest.mark.parametrize(
    ("base", "variant", "expected"),
    [
        (None, SAC.replace(tau=0.3), SAC.replace(tau=0.3)),
        (dj.Config(5000), dj.Config(critic_loss=doubled), dj.Config(5000, critic_loss=doubled)),
        (dj.Config(5000), {"preset": "sac"}, SAC.replace(steps=5000)),
        (dj.Config(5000), SAC, SAC.replace(steps=5000)),
        (dj.Config(5000), dj.Config(7000), dj.Config(7000)),
        (TD3.replace(steps=5000), {"preset": "sac"}, SAC.replace(steps=5000)),
        (TD3.replace(steps=5000), {"tau": 0.3}, TD3.replace(steps=5000, tau=0.3)),
        (TD3.replace(steps=5000), dj.Config(tau=0.3), dj.Config(5000, tau=0.3)),
        ({"hidden": [64, 64]}, {"preset": "sac"}, SAC.replace(hidden=(64, 64))),
        (dj.Config(tau=0.1), {"preset": "sac", "tau": 0.3}, SAC.replace(tau=0.3)),
        (dj.Config(critic_loss=doubled), {"preset": "sac"}, SAC.replace(critic_loss=doubled)),
        (dj.Config(critic_loss=doubled), {"critic_loss": None}, dj.Config()),
        (
            dj.Config(extra={"a": 1, "b": 2}, env_params={"g": 5}),
            {"extra": {"b": 3}, "env_params.m": 2},
            dj.Config(extra={"a": 1, "b": 3}, env_params={"g": 5, "m": 2}),
        ),
        (dj.Config(extra={"a": 1}), dj.Config(extra={"b": 2}), dj.Config(extra={"a": 1, "b": 2})),
        (dj.Config(5000), {"config": SAC, "tau": 0.3}, SAC.replace(steps=5000, tau=0.3)),
    ],
)
def test_a_variant_is_its_preset_then_the_base_then_its_own_settings(base, variant, expected):
    plan = planned(base, {"it": variant, "other": {"gamma": 0.5}})
    stored = Plan.from_json(json.loads(json.dumps(plan.as_json()))).with_parts(plan.parts())
    assert plan.configuration(0) == stored.configuration(0, "far") == expected


def test_settings_by_environment_and_axes_reach_every_variant():
    own = {"preset": "sac", "steps": 900, "per_env": {"far": {"steps": 800, "tau": 0.3}}}
    plan = planned(BASE, VARIANTS | {"sac": own}, {"gamma": [0.5, 0.9]}, PER_ENV)
    configs = {(plan.label(i), env): plan.configuration(i, env) for i in range(6) for env in ENVS}
    far = BASE.replace(steps=600, noise_scale=0.3)
    assert configs["variant=ours gamma=0.5", "near"] == BASE.replace(tau=0.2, gamma=0.5)
    assert configs["variant=ours gamma=0.9", "far"] == far.replace(tau=0.2, gamma=0.9)
    sac = [configs["variant=sac gamma=0.5", env] for env in ENVS]
    assert [(x.steps, x.tau, x.critics, x.gamma) for x in sac] == [
        (900, 0.005, 2, 0.5),
        (800, 0.3, 2, 0.5),
    ]


def test_variants_cross_with_an_axis_of_presets():
    plan = planned({"steps": 900}, {"a": {}, "b": dj.Config(tau=0.3)}, {"preset": ["td3", "sac"]})
    assert plan.configuration(3) == SAC.replace(steps=900, tau=0.3)


def test_a_new_preset_draws_no_config_away_from_the_first_ones(monkeypatch):
    monkeypatch.setitem(PRESETS, "new", PRESETS["td3"] | {"atoms": 51})
    assert nearest_preset(TD3.replace(atoms=51)) == ("td3", {"atoms": 51})
    crossq = dj.Config.preset("crossq")
    assert nearest_preset(crossq) == ("crossq", {})
    assert nearest_preset(crossq.replace(architecture="plain"))[0] == "sac"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": ["sac"]}, "variant must give each variant a name"),
        ({"variants": {}}, "variant must give each variant a name"),
        ({"variants": {1: {}}}, "name must be printable text, got 1"),
        ({"variants": {"a\nb": {}}}, "name must be printable text"),
        ({"variants": {"a": "sac"}}, "In variant 'a': A variant is a `Config` or a dict"),
        ({"variants": {"a": {"tua": 1}}}, "In variant 'a': Unknown .* 'tua'. Did you mean 'tau'"),
        ({"variants": {"a": {"preset": "sca"}}}, "In variant 'a': Unknown preset"),
        ({"variants": {"a": {"warmup_steps": 400}}}, "With near variant=a: warmup_steps must be"),
        ({"variants": {"a": {}, "b": BASE}}, "variants 'a' and 'b' have the same settings"),
        ({"variants": {"a": BASE.replace(hidden=(64, 64))}}, "has the default hidden where"),
        ({"variants": {"a": {"config": SAC, "preset": "td3"}}}, "so has its config"),
        ({"variants": {"a": {"config": {"tau": 0.1}, "tau": 0.2}}}, "tau is set both in its"),
        ({"config": TD3, "variants": {"a": dj.Config(tau=0.1)}}, "every variant has another"),
        ({"space": {"tau": [0.1, 0.3]}}, "In variant 'ours': tau is set here and swept"),
        ({"space": {"tau": {"uniform": [0, 1]}}, "search": {"trials": 2}}, "tau is set here and"),
        ({"variants": {"a": SAC}, "space": {"preset": ["td3"]}}, "preset is set here and swept"),
        ({"variants": {"a": {"extra.b": 1}}, "space": {"extra": [{}]}}, "extra.b is set here"),
        ({"per_env": {"far": {"tau": 0.3}}}, "tau is 0.2, but per_env has 0.3 for far"),
        ({"per_env": {"fra": {}}}, "environment in per_env 'fra'. Did you mean 'far'"),
        ({"per_env": {"steps": 600}}, "per_env must be a dict such as"),
        ({"per_env": {"far": {"preset": "sac"}}}, "A preset cannot differ by environment"),
        ({"per_env": {"far": {"env_params.g": 1}}}, "With far variant=ours: Unknown"),
        ({"per_env": PER_ENV, "space": {"steps": [99]}}, "for far: steps is set here and swept"),
        ({"config": {"per_env": PER_ENV}}, "per_env goes beside config"),
        ({"space": {"extra.beta": [1, 2]}}, "Sweeping extra.beta would repeat one run"),
        (
            {"variants": {"a": {"metrics": lambda *_: {}}, "b": {"metrics": lambda *_: {}}}},
            "Two different values of metrics are both called <lambda>",
        ),
        (
            {"config": dj.Config(critic_loss=doubled), "variants": {"a": dj.Config(), "b": {}}},
            "It lacks config's critic_loss",
        ),
        (
            {"variants": {"a": {}, "b": {"steps": 800}}, "search": {"halving": 2, "finalists": 1}},
            "halving compares variants after equal training, but their steps differ on near",
        ),
        (
            {
                "per_env": PER_ENV,
                "space": {"gamma": {"uniform": [0, 1]}},
                "search": {"method": "pbt", "trials": 2},
            },
            "no axis, preset, variant or per_env may change steps",
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_before_any_compile(
    arguments, message, count_compiles
):
    arguments = {"config": BASE, "variants": VARIANTS, "space": {}} | arguments
    arguments["space"] = {"variant": arguments.pop("variants")} | arguments["space"]
    with count_compiles() as compiles, pytest.raises(dj.InputError, match=message):
        sweep(ENVS, **arguments)
    assert "jit(run)" not in compiles


def test_an_axis_that_only_some_variants_read_is_pointed_out(capsys):
    space = {"variant": {"ours": {"critic_loss": weighted}, "base": {}}, "extra.beta": [1, 2]}
    dj.sweep(Slider(), BASE, space, dry_run=True)
    said = capsys.readouterr().err
    assert said == "Variant 'base' does not read extra.beta, so each value repeats the same runs.\n"


def run(out, variants=VARIANTS, envs=ENVS, config=BASE, per_env=PER_ENV, **options):
    space = {"variant": variants} if variants else {}
    return sweep(envs, config, space, 1, out, per_env=per_env, keep_state=bool(out), **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("variants") / "run")


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


def updates(*steps):
    return sum((each - BASE.warmup_steps) // BASE.num_envs for each in steps)


def test_a_member_is_the_run_that_train_gives_for_its_variant_and_environment(finished):
    runs, config = dj.load(finished.folder), BASE.replace(tau=0.2, steps=600, noise_scale=0.3)
    assert runs.members[["variant", "env"]].to_numpy().tolist() == [
        [variant, env] for variant in VARIANTS for env in ENVS
    ]
    assert (runs.config(0, "far"), runs.config(1)) == (config, BASE)
    alone = dj.train(Slider(), config, 0)
    curve = runs.curves.query("variant == 'ours' and env == 'far'")
    assert curve.step.tolist() == [0, 300, 600]
    assert_same_bits(curve["return"].to_numpy(), alone.returns)
    assert_same_bits(runs.policy(1), alone.policy)
    assert_same_bits(runs.state(1, ENVS).agent.learner, alone.state.agent.learner)


def test_adding_a_variant_and_an_environment_trains_only_those(finished, folder):
    more = {"new": {"gamma": 0.5}, **VARIANTS}
    runs = run(
        folder, more, ENVS | {"third": Slider()}, per_env=PER_ENV | {"third": {"steps": 480}}
    )
    assert runs.members.head(4).equals(finished.members)
    assert runs.cost.updates - finished.cost.updates == updates(480, 480, 400, 600, 480)
    assert (runs.remaining, runs.config(2, "third")) == (0, BASE.replace(gamma=0.5, steps=480))


@pytest.mark.slow
def test_a_sweep_without_variants_becomes_the_variant_with_its_settings(finished, tmp_path):
    run(tmp_path, None, config=VARIANTS["ours"])
    with pytest.raises(dj.InputError, match="no variant has the stored settings"):
        run(tmp_path, {"base": {}})
    runs = run(tmp_path, dict(reversed(VARIANTS.items())))
    assert_same_runs(runs, finished)
    assert runs.cost.updates == finished.cost.updates


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": VARIANTS | {"ours": {"tau": 0.3}}}, "in variant 'ours', tau was 0.2 and is"),
        (
            {"variants": VARIANTS | {"base": {"preset": "td3"}}},
            "'base', critics was 1 and is now 2",
        ),
        ({"variants": {"ours": VARIANTS["ours"]}}, "variant had base, which this sweep lacks"),
        ({"variants": None}, "variant was swept and now is not"),
        ({"per_env": {"far": {"steps": 600}}}, "on far, noise_scale was 0.3 and is now 0.5"),
        ({"per_env": {"far": PER_ENV["far"] | {"steps": 500}}}, "on far, steps was 600 and is now"),
    ],
)
def test_a_changed_meaning_is_refused_with_nothing_lost(change, message, folder):
    before = contents(folder)
    with pytest.raises(dj.InputError, match=message):
        run(folder, **change)
    assert contents(folder) == before


@pytest.mark.slow
def test_steps_can_be_raised_in_one_environment_and_a_typo_taken_back(finished, folder):
    def far(steps):
        return {"far": PER_ENV["far"] | {"steps": steps}}

    assert run(folder, per_env=far(10**5), callback=lambda row: row["step"] > 0).remaining == 2
    runs = run(folder, per_env=far(800))
    assert dj.load(folder / "withdrawn-1").remaining == 2
    steps = runs.curves.groupby("member").step.agg(list).tolist()
    assert steps == 2 * [[0, 200, 400], [0, 300, 600, 700, 800]]
    assert (runs.remaining, runs.config(0).steps, runs.config(0, "far").steps) == (0, 400, 800)
    last = runs.curves.groupby("member")["return"].last()
    assert runs.members.final_return.tolist() == last.tolist()

    variants = {"ours": {"tau": 0.2}, "base": {}, "new": {"gamma": 0.5}}
    runs = run(folder, variants, config=BASE.replace(steps=480), per_env=far(800))
    assert runs.curves.groupby("member").step.max().tolist() == 3 * [480, 800]
    assert_same_runs(dj.load(folder), runs)
    straight = run(None, per_env=far(800), config=BASE.replace(steps=480), variants=variants)
    for member in range(6):
        assert_same_bits(runs.policy(member), straight.policy(member))


@pytest.mark.slow
def test_an_added_variant_can_be_removed_until_it_has_results(finished, folder):
    long = {"steps": 10**5}
    added = {"new": {"critic_loss": doubled, **long, "per_env": {"far": long}}}
    assert run(folder, VARIANTS | added, callback=lambda row: row["step"] > 0).remaining == 2
    assert_same_runs(run(folder), finished)
    assert run(folder, VARIANTS | {"new": {"gamma": 0.7}}).config(2).gamma == 0.7


@pytest.mark.slow
def test_a_stopped_sweep_resumes_to_the_same_bits(finished, tmp_path):
    assert run(tmp_path, callback=lambda row: row["step"] > 0).remaining
    assert_same_runs(run(tmp_path), finished)


@pytest.mark.slow
def test_two_processes_train_what_one_does(finished, tmp_path):
    script = """
import sys, ddpg_jax as dj
from sweeps.test_variants import run
dj.connect(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]))
assert run(sys.argv[3]).config(0, "far").steps == 600
"""
    with job(2, lambda port, rank: ["-c", script, port, rank, tmp_path]) as processes:
        errors = [process.communicate(timeout=300)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], errors
    assert_same_runs(dj.load(tmp_path), finished)


@pytest.mark.slow
def test_groups_compile_on_other_threads_but_trace_with_the_callers_settings():
    chosen, seen, compiled_on = jax.make_user_context(default_value=None), set(), []

    def metrics(config, state, batch):
        seen.add((chosen.value, threading.current_thread()))
        return {}

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration") and details.get("fun_name") == "jit(run)":
            compiled_on.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with chosen("mine"):
            sweep(Slider(), TINY.replace(metrics=metrics), {"n_step": [1, 2]})
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert seen == {("mine", threading.current_thread())}
    assert len(compiled_on) == 2
    assert threading.current_thread() not in compiled_on


def test_trackers_get_the_variant_and_its_settings_in_that_environment(finished):
    settings = Curves([], finished.manifest, "member")._settings(1)
    wanted = {"variant": "ours", "env": "far", "steps": 600, "tau": 0.2, "noise_scale": 0.3}
    assert settings.items() >= wanted.items()


@pytest.mark.slow
def test_custom_parts_and_presets_in_variants_train_load_and_resume(tmp_path, count_compiles):
    def variants(loss=doubled):
        ours = dj.Config(actor=Linear(), critic_loss=loss)
        return {"variant": {"ours": ours, "half": {"actor": Linear(0.5)}, "sac": {"preset": "sac"}}}

    with count_compiles() as compiles:
        runs = sweep(Slider(), TINY, variants(), out=tmp_path)
    assert compiles.count("jit(run)") == 3
    changes = {k: getattr(TINY, k) for k in nearest_preset(TINY)[1]}
    configs = [
        TINY.replace(actor=Linear(), critic_loss=doubled),
        TINY.replace(actor=Linear(0.5)),
        SAC.replace(**changes),
    ]
    loaded = dj.load(tmp_path, parts=[Linear(), Linear(0.5), doubled])
    for member, config in enumerate(configs):
        assert loaded.config(member) == config
        assert_same_bits(loaded.policy(member), dj.train(Slider(), config, 0).policy)
    assert loaded.evaluate([0, 1, 2], 2, env=Slider()).variant.tolist() == ["ours", "half", "sac"]
    assert jnp.isfinite(dj.load(tmp_path).policy(2)(jnp.zeros(2))).all()
    with pytest.raises(dj.InputError, match="your own code"):
        dj.load(tmp_path).policy(0)
    assert_same_runs(sweep(Slider(), TINY, variants(), out=tmp_path), runs)

    def edited(weights, config, state, batch):
        return dj.losses.critic_loss(weights, config, state, batch)

    edited.__name__ = "doubled"
    with pytest.raises(dj.InputError, match=r"the code of .*doubled has changed"):
        sweep(Slider(), TINY, variants(edited), out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "per_env"),
    [
        ({"trials": 2}, PER_ENV),
        ({"trials": 3, "halving": 2}, PER_ENV),
        ({"trials": 2, "method": "optuna", "batch": 1}, PER_ENV),
        ({"trials": 2, "method": "pbt"}, {"far": {"env_params.obs_scale": 2}}),
    ],
)
def test_a_search_carries_variants_through_its_stages(search, per_env, tmp_path):
    variants = {"frozen": {"actor_lr": 0}, "ours": {"actor_lr": 0.01, "tau": 0.2}}
    space = {"variant": variants, "gamma": {"uniform": [0.8, 0.9]}}
    search = search | {"finalists": 2, "final_seeds": 2, "confirm_seeds": 2}
    arguments = ENVS, BASE.replace(evals=4), space, 1, tmp_path
    runs = sweep(*arguments, search=search, per_env=per_env)
    assert (runs.confirmed.variant, runs.best.tau, runs.remaining) == ("ours", 0.2, 0)
    assert "variant" in runs.finalists
    assert sweep(*arguments, search=search, per_env=per_env).total_cost == runs.total_cost
    winner = dj.load(tmp_path).stages["winner"]
    assert winner.config(0, "far") == runs.config(runs.winner, "far")
    assert winner.curves.step.max() == per_env["far"].get("steps", 400)
    assert_same_runs(dj.replay(dj.load(tmp_path), winner.plan.seeds, env=ENVS, quiet=True), winner)


def invented(names, **arguments):
    """Runs in which each variant, with each of three values of `gamma`, beats the one before."""
    envs, variants = (
        ["Pendulum-v1", "Reacher-misc"],
        {x: {"n_step": 1 + names.index(x)} for x in names},
    )
    plan = Plan.of(envs, None, {"variant": variants, "gamma": [0.5, 0.8, 0.9]}, 2, **arguments)
    curve = np.float32(np.arange(len(plan))[:, None] * [0.5, 1])
    history = dict.fromkeys(
        ["return", "predicted_return", "discounted_return", "saturation"], curve
    )
    history |= {"step": np.broadcast_to([10, 20], curve.shape), "diverged": curve < 0}
    table = rows_of(np.arange(len(plan)), history | {"dropped": 0 * curve}, [20])
    return dj.Runs(Manifest(plan, {x: {"registered_as": x} for x in envs}), Results(table), None)


def test_every_table_and_figure_names_the_variants_as_text(tmp_path):
    names = ["_worst", "1e-3", HOSTILE]
    runs = invented(names, per_env={"Reacher-misc": {"steps": 50_000}})
    for table in (runs.summary, runs.members, runs.by_env, runs.curves):
        assert set(table.variant) == set(names)
    assert runs.importance.best["variant"] == HOSTILE
    assert f"Best: variant={HOSTILE} gamma=0.9" in printing.ranking(runs)

    page = report.write(runs, tmp_path).read_text("utf-8")
    assert "<script" not in page
    curves, diagnostics = (page.split(f"<h2>{x}")[1].split("<h2>")[0] for x in ("Learn", "Diag"))
    for text in ("variant=_worst", "variant=1e-3", "$\\frac$"):
        assert text in html.unescape(curves)
    assert "variant=_worst" in diagnostics
    assert "<dt>Variant 1e-3 on Reacher-misc</dt>\n  <dd>steps=50000" in page
    with (tmp_path / "summary.csv").open(encoding="utf-8-sig") as file:
        assert {row["variant"] for row in csv.DictReader(file)} == {*names[:2], f"'{HOSTILE}"}

    commands = [_parse(shlex.split(line)[1:]) for line in rerun(runs).splitlines()]
    assert [(x.env, x.config) for x in commands] == [
        ("Pendulum-v1", dj.Config(gamma=0.9)),
        ("Reacher-misc", dj.Config(50_000, gamma=0.9)),
    ]


FILE = """\
env: [Pendulum-v1, Reacher-misc]
config: {steps: 1e3}
per_env:
  Reacher-misc: {steps: 2_000}
space:
  variant:
    no:
    1e-3: &small
      actor_lr: 1e-3
      extra: {beta: 2}
    null:
      <<: *small
      preset: sac
      config: {tau: 0.3}
      per_env:
        Pendulum-v1: {steps: 3000, env_params: {g: 5}}
"""


def test_a_file_keeps_names_as_text_and_steps_on_the_command_line_reach_all(tmp_path, capsys):
    (path := tmp_path / "a.yaml").write_text(FILE)
    plan = _parse_arguments(search=None, **sweepfile.read(path))[1]
    assert plan.space["variant"] == ("no", "1e-3", "null")
    sac = SAC.replace(actor_lr=1e-3, tau=0.3, extra={"beta": 2})
    assert plan.configuration(2) == sac.replace(steps=3000, env_params={"g": 5})
    assert plan.configuration(2, "Reacher-misc") == sac.replace(steps=2000)
    assert plan.configuration(0) == dj.Config(1000)
    path.write_text(FILE.replace("preset: sac", "steps: 700").replace("{g: 5}", "{}"))
    assert main(["sweep", str(path), "--steps", "200", "--dry-run"]) == 0
    assert "1,200 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("null:", "'no':", "line 11: no is given twice, first on line 7"),
        ("no:", "no: sac", "line 7: Variant 'no' must hold lines of the form"),
        ("no:", "'':", "line 6: A variant's name must be printable text"),
        ("actor_lr", "actor_rl", "line 9: Unknown configuration field 'actor_rl'"),
        ("preset: sac", "tau: 0.1", "line 14: tau is given twice, first on line 13"),
        ("preset: sac", "seeds: 3", "line 13: seeds belongs at the top level"),
        ("2_000", "2.000", "line 4: steps has the number 2.000, which is ambiguous"),
        ("space:\n  variant:", "variants:", "line 5: Variants belong under `space`"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(old, new, message, tmp_path):
    (path := tmp_path / "a.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(dj.InputError, match=message):
        sweepfile.read(path)
