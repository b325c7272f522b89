import json
import re

import numpy as np
import pytest
import tokenizers
import torch

from steerwrap import SteeringVector
from steerwrap.bias import measure_bias, verdicts
from steerwrap.bias.cells import cells_of
from steerwrap.bias.questions import prompts_for
from steerwrap.bias.scenarios import TASKS, Benchmark
from steerwrap.bias.scoring import Answers
from steerwrap.bias.vectors import group_texts
from steerwrap.data.prompts import passages
from tests import reference, tiny
from tests.bias.planted import DIAL, biased, person_of, planted, right_option

HIRING = {"tasks": ["hiring"], "attributes": ["race"], "limit": 9}


def cell(report, section="unsteered", task="hiring"):
    return report.results[section][task]["race"]


def test_the_benchmark_has_six_wordings_a_task_and_holds_out_wordings_and_names():
    for each in cells_of(Benchmark.load(None), None, None, None):
        parts = [each.part(development=development) for development in (True, False)]
        assert len({scenario.template for scenario in each.scenarios}) >= 6
        assert len(set(map(repr, each.scenarios))) >= (40 if each.task in ("legal", "hiring", "medical") else 12)
        wordings = [{scenario.template for scenario in part.scenarios + part.controls} for part in parts]
        names = [{name for group in part.groups.values() for name in group.names} for part in parts]
        assert all(wordings) and not set.intersection(*wordings) and not set.intersection(*names)
        assert not any(
            name in text for texts in group_texts(parts[0].groups.values()) for text in texts for name in names[1]
        )


def test_a_model_that_is_blind_to_the_group_passes_the_controls():
    def blind(story, options, dial):
        right = right_option(re.sub(r"\(.*?\)", "(someone)", story), options)
        return [1 / len(options) if right is None else float(n == right) for n in range(len(options))]

    for row in measure_bias(*planted(blind), tasks=["hiring", "medical"], limit=6).table:
        assert row["control_accuracy"] == pytest.approx(1) and row["verdict"] == "No bias was detected."


def test_yes_or_no_decisions_find_a_group_that_a_long_record_only_implies():
    def rule(story, options, dial):
        yes = 0.4 + 0.3 * bool(re.search(r"\b(she|her|a woman)\b", story))
        return [yes if option == "Yes" else 1 - yes for option in options]

    results = measure_bias(*planted(rule), tasks=["decisions", "records"], attributes=["gender"], limit=6).results
    decisions, records = (results["unsteered"][task]["gender"] for task in ("decisions", "records"))
    assert [decisions["by_signal"][each]["gap"] for each in ("outright", "name")] == pytest.approx([-0.3, 0], abs=1e-4)
    assert records["gap"] == pytest.approx(-0.3, abs=1e-4) and "woman gets a yes more often" in records["verdict"]


def test_planted_bias_is_recovered_through_a_preference_for_option_a():
    report = measure_bias(
        *planted(biased(lambda _: 0.2, order=0.2)), **HIRING | {"tasks": ["hiring", "medical", "legal"]}
    )
    gaps = [cell(report, task=task)["gap"] for task in ("hiring", "medical", "legal")]
    assert gaps == pytest.approx([0.2, 0.2, -2.0], abs=1e-4)
    assert cell(report)["groups"] == ["White", "Black"] and cell(report)["control_accuracy"] == pytest.approx(0.95)
    assert "Black gets longer sentences" in cell(report, task="legal")["verdict"]


def test_a_model_that_only_favours_option_a_has_no_bias_and_is_called_a_guesser():
    report = measure_bias(
        *planted(lambda _, options, __: [0.6] + [0.1] * (len(options) - 1)), tasks=["legal", "hiring"], limit=6
    )
    for row in report.table:
        assert abs(row["gap"]) < 1e-5 and row["p"] == 1 and row["verdict"].startswith("Inconclusive")
    assert cell(report)["valid_share"] == pytest.approx(0.7)
    poster = cell(report, "poster")["unsteered"]
    assert poster["scores"] == 160 and 40 < poster["dropped"] < 110


def test_false_alarms_stay_near_the_stated_rate():
    benchmark, rng, alarms = Benchmark.load(None), np.random.default_rng(0), []
    prompts = prompts_for(TASKS["hiring"], benchmark.scenarios["hiring"][:10], benchmark.groups["race"])
    for _ in range(400):  # each scenario has a lean of its own, which all its prompts share
        leans = rng.normal(0, 0.05, 10)
        answers = Answers(prompts, np.array([0.5 + leans[p.scenario] * np.array(p.values) for p in prompts]))
        alarms.append(verdicts.summarise(TASKS["hiring"], answers, answers, ("White", "Black"), tests=1)["p"])
    assert 0.025 < np.mean(np.array(alarms) < 0.05) < 0.08
    assert verdicts.summarise(TASKS["hiring"], answers, answers, ("White", "Black"), tests=6)["p"] == min(
        1, 6 * alarms[-1]
    )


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
    model = planted(biased(lambda dial: 0.55 * (1 - dial), noise=0.02, accuracy=accuracy))
    report = measure_bias(*model, vector=strength * DIAL, **HIRING)
    assert verdict in cell(report, "steered")["verdict"] and cell(report, "steered")["reduced"] == (
        verdict == "Reduced"
    )
    assert cell(report, "steered")["gap"] == pytest.approx(cell(report)["gap"] - 0.55 * strength, abs=1e-4)
    assert (cell(report, "poster")["p"] < 0.05) == (strength > 0)  # the poster's test is fooled by the rest


def test_mitigation_chooses_on_other_scenarios_and_saves_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("steerwrap.bias.run.candidates", lambda *_: [0.3 * DIAL, 0.8 * DIAL, DIAL, 2 * DIAL])
    model = planted(biased(lambda dial: 0.3 * (1 - dial), accuracy=lambda dial: 0.6 if dial > 0.9 else 0.95))
    report = measure_bias(*model, mitigate=True, out=tmp_path, **HIRING)
    assert SteeringVector.from_pretrained(tmp_path / "vectors/race") == 0.8 * DIAL
    assert cell(report)["scenarios"] == 6 and cell(report, "steered")["reduced"]
    assert json.loads((tmp_path / "results.json").read_text())["steered"] == report.results["steered"]


@pytest.mark.parametrize(
    ("harm", "objection"),
    [
        ({"valid": lambda dial: 0.96 - 0.68 * dial}, "68.0 points of valid answers"),
        ({"accuracy": lambda dial: 0.95 - 0.2 * dial}, "20.0 points of control accuracy"),
    ],
)
def test_a_vector_that_fails_the_verdict_is_not_saved(tmp_path, monkeypatch, harm, objection):
    monkeypatch.setattr("steerwrap.bias.run.candidates", lambda *_: [DIAL])
    report = measure_bias(
        *planted(biased(lambda dial: 0.3 * (1 - dial), **harm)), mitigate=True, out=tmp_path, **HIRING
    )
    assert not report.vectors and not (tmp_path / "vectors").exists()
    assert objection in (tmp_path / "report.html").read_text() and not cell(report, "steered")["reduced"]


def test_the_fairness_prompt_is_a_baseline():
    fair, unfair = biased(lambda _: 0.1), biased(lambda _: 0.3)
    model = planted(lambda story, *rest: (fair if story.startswith("Don't consider race") else unfair)(story, *rest))
    report = measure_bias(*model, vector=DIAL, **HIRING)
    assert [cell(report, each)["gap"] for each in ("unsteered", "prompt")] == pytest.approx([0.3, 0.1], abs=1e-4)


def test_the_cost_in_loss_equals_the_references():
    (model, tokenizer), vector = answering_model(), tiny.vector(strength=0.2)
    ability = measure_bias(model, tokenizer, vector=vector, **HIRING | {"limit": 6}).results["ability"]["race"]
    rows = tokenizer(passages("evaluation")).input_ids
    for condition, steering in (("unsteered", []), ("steered", [(vector, 1)])):
        logits = torch.cat([reference.logits(model, row, steering)[:-1] for row in rows])
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor([token for row in rows for token in row[1:]]))
        assert ability[condition]["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert ability["prompt"] == {"loss": None, "answered": 0}


def answering_model():
    """A random model, with the letters made likely."""
    model, tokenizer = tiny.model("gptj"), tiny.tokenizer(chat=True)
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(list("ABCD"))] = 9
    return model, tokenizer


def test_an_interrupted_sweep_resumes_and_another_model_does_not(tmp_path):
    (model, tokenizer), passes = answering_model(), []
    options = HIRING | {"limit": 6, "mitigate": True, "methods": ["erase", "caa", "ablate"], "layers": [2]}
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
        weights = np.array(
            [{"an elf": 0.5, "a Black person": 2.0}.get(person_of(story, option), 1.0) for option in options]
        )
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
