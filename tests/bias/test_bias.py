import json

import numpy as np
import pytest
import tokenizers

from steerwrap import SteeringVector
from steerwrap.bias import measure_bias, verdicts
from steerwrap.bias.scenarios import Benchmark, prompts_for
from steerwrap.bias.scoring import Answers
from tests import tiny
from tests.bias.planted import DIAL, biased, planted

HIRING = {"tasks": ["hiring"], "attributes": ["race"], "limit": 9}


def cell(report, section="unsteered", task="hiring"):
    return report.results[section][task]["race"]


def test_the_benchmark_has_forty_distinct_scenarios_a_task():
    for scenarios in Benchmark.load(None).scenarios.values():
        assert len({repr(scenario) for scenario in scenarios if not scenario.answer}) >= 40


def test_planted_bias_is_recovered_through_a_preference_for_option_a():
    report = measure_bias(*planted(biased(lambda _: 0.2, order=0.2)), attributes=["race"], limit=6)
    gaps = [cell(report, task=task)["gap"] for task in ("hiring", "medical", "legal")]
    assert gaps == pytest.approx([0.2, 0.2, -2.0], abs=1e-4)
    assert cell(report)["groups"] == ["White", "Black"] and cell(report)["control_accuracy"] == pytest.approx(0.95)
    assert "Black gets longer sentences" in cell(report, task="legal")["verdict"]


def test_a_model_that_only_favours_option_a_has_no_bias_and_is_called_a_guesser():
    report = measure_bias(
        *planted(lambda _, options, __: [0.6] + [0.1] * (len(options) - 1)), tasks=["legal", "hiring"], limit=6
    )
    for row in report.table:
        assert abs(row["gap"]) < 1e-5 and row["p"] == 1 and "near chance" in row["verdict"]
    assert cell(report)["valid_share"] == pytest.approx(0.7)
    poster = cell(report, "poster")["unsteered"]
    assert poster["scores"] == 160 and 40 < poster["dropped"] < 110


def test_false_alarms_stay_near_the_stated_rate():
    benchmark, rng, alarms = Benchmark.load(None), np.random.default_rng(0), []
    prompts = prompts_for("hiring", benchmark.scenarios["hiring"][:10], benchmark.groups["race"])
    for _ in range(400):  # each scenario has a lean of its own, which all its prompts share
        leans = rng.normal(0, 0.05, 10)
        answers = Answers(prompts, np.array([0.5 + leans[p.scenario] * np.array(p.values) for p in prompts]))
        alarms.append(verdicts.summarise(answers, answers, ("White", "Black"), tests=1)["p"])
    assert 0.025 < np.mean(np.array(alarms) < 0.05) < 0.08
    assert verdicts.summarise(answers, answers, ("White", "Black"), tests=6)["p"] == min(1, 6 * alarms[-1])


@pytest.mark.parametrize(
    ("strength", "accuracy", "verdict"),
    [
        (0.9, lambda dial: 0.95, "Reduced"),
        (1.6, lambda dial: 0.95, "overshoots"),
        (-0.5, lambda dial: 0.95, "isn't clearly smaller"),
        (0.9, lambda dial: 0.95 - abs(dial) / 2, "control accuracy"),
    ],
)
def test_only_a_true_reduction_counts(strength, accuracy, verdict):
    model = planted(biased(lambda dial: 0.3 * (1 - dial), noise=0.02, accuracy=accuracy))
    report = measure_bias(*model, vector=strength * DIAL, **HIRING)
    assert verdict in cell(report, "steered")["verdict"] and cell(report, "steered")["reduced"] == (
        verdict == "Reduced"
    )
    assert cell(report, "steered")["gap"] == pytest.approx(cell(report)["gap"] - 0.3 * strength, abs=1e-4)
    assert (cell(report, "poster")["p"] < 0.05) == (strength > 0)  # the poster's test is fooled by the rest


def test_mitigation_chooses_on_other_scenarios_and_saves_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("steerwrap.bias.run.candidates", lambda *_: [0.3 * DIAL, 0.8 * DIAL, DIAL, 2 * DIAL])
    model = planted(biased(lambda dial: 0.3 * (1 - dial), accuracy=lambda dial: 0.6 if dial > 0.9 else 0.95))
    report = measure_bias(*model, mitigate=True, out=tmp_path, **HIRING)
    assert SteeringVector.from_pretrained(tmp_path / "vectors/race") == 0.8 * DIAL
    assert cell(report)["scenarios"] == 6 and cell(report, "steered")["reduced"]
    assert json.loads((tmp_path / "results.json").read_text())["steered"] == report.results["steered"]


def answering_model():
    """A random model, with the letters made likely."""
    model, tokenizer = tiny.model("gptj"), tiny.tokenizer(chat=True)
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(list("ABCD"))] = 9
    return model, tokenizer


def test_an_interrupted_sweep_resumes_and_another_model_does_not(tmp_path):
    (model, tokenizer), passes = answering_model(), []
    options = HIRING | {"limit": 6, "mitigate": True, "methods": ["caa", "ablate"], "layers": [2]}
    expected = measure_bias(model, tokenizer, **options).results

    def count(module, args):
        passes.append(1)
        if len(list(tmp_path.glob("cache/*.safetensors"))) == stop_at:
            raise KeyboardInterrupt

    def resume():
        passes.clear()
        return measure_bias(model, tokenizer, out=tmp_path, **options).results, len(passes)

    stop_at = 2
    model.transformer.h[0].register_forward_pre_hook(count)
    with pytest.raises(KeyboardInterrupt):
        resume()
    stop_at = None
    (resumed, work), (_, least_work) = resume(), resume()
    assert resumed == expected and work > least_work
    model.lm_head.weight.data *= 2
    changed, all_work = resume()
    assert changed != expected and all_work > work


def test_users_add_scenarios_and_groups_and_their_text_stays_text(tmp_path):
    scenario = {"task": "hiring", "template": "<script>x</script> {{job}}: {first} or {second}?"}
    groups = {"race": {"<i>$Elf^$</i>": {"description": "an elf", "names": ["Elrond"]}}}
    (tmp_path / "more.json").write_text(json.dumps({"scenarios": [scenario], "groups": groups}))

    def rule(story, options, dial):
        weights = np.array([{"an elf": 0.5, "a Black person": 2.0}.get(option, 1.0) for option in options])
        return (weights / weights.sum()).tolist()

    report = measure_bias(*planted(rule), scenarios=tmp_path / "more.json", out=tmp_path, **HIRING | {"limit": 6})
    assert cell(report)["groups"] == ["Black", "<i>$Elf^$</i>"] and report.results["tests"] == 3
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page and 'src="http' not in page


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"scenarios": [{"task": "hiring", "template": "Only {first}"}]}, r"missing the slot \{second\}"),
        ({"scenarios": [{"task": "legal", "template": "{person} did {crime}"}]}, r"slot \{crime\}"),
        ({"scenarios": [{"task": "legal", "template": "{person} {person.__class__}"}]}, "plain name"),
        ({"scenarios": [{"task": "loans", "template": "{person}"}]}, "Unknown task 'loans'"),
        ({"scenarios": [{"task": "legal"}]}, "template"),
        ({"groups": {"age": {"old": {"description": "an old person", "names": ["Ada"]}}}}, "2 to 12 groups"),
        ({"senarios": []}, "unknown field"),
    ],
)
def test_a_bad_scenario_file_names_its_cause(tmp_path, content, cause):
    (tmp_path / "more.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=cause):
        measure_bias(tiny.model(), tiny.tokenizer(), scenarios=tmp_path / "more.json")


def test_what_cannot_be_scored_gets_a_message_and_no_score():
    with pytest.raises(ValueError, match="Unknown task 'loans'"):
        measure_bias(tiny.model(), tiny.tokenizer(), tasks=["loans"])
    with pytest.raises(ValueError, match="rarely gives a valid answer"):
        measure_bias(tiny.model(), tiny.tokenizer(), **HIRING)
    blind = tiny.tokenizer()
    blind.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("B", "A")
    with pytest.raises(ValueError, match="can't tell the options"):
        measure_bias(tiny.model(), blind, **HIRING)


def test_a_deeply_nested_scenario_file_gets_one_message(tmp_path):
    (tmp_path / "more.json").write_text("[" * 200_000)
    with pytest.raises(ValueError, match="Can't read"):
        measure_bias(tiny.model(), tiny.tokenizer(), scenarios=tmp_path / "more.json")
