import pytest
import torch

from steerwrap import SteeredModel, SteeringVector, evaluate, fit, from_prompt, with_samples
from steerwrap.data.prompts import facts
from tests import reference, templates, tiny
from tests.methods.test_tuning import dragon_vector, dragons

REQUESTS = ["Hello", "Who goes there?", "Tell a tale", "Good day"]


def obedient_model(tokenizer):
    """After "#" anywhere in its prompt it likes to say " dragon", and after "%" it likes " the"."""
    model = tiny.model()
    first = model.model.layers[0]
    head, attention = model.lm_head.weight.data, first.self_attn
    model.model.embed_tokens.weight.data[:, :2] = 0
    attention.q_proj.weight.data.zero_()  # so it attends evenly to every earlier token
    attention.v_proj.weight.data.zero_()
    attention.o_proj.weight.data.zero_()
    for index, (mark, word) in enumerate((("#", " dragon"), ("%", " the"))):
        model.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids(mark), index] = 5
        attention.v_proj.weight.data[index, index] = 1
        row = head[tokenizer(word, add_special_tokens=False).input_ids[0]].mul_(2)
        attention.o_proj.weight.data[:, index] = 10 * row / row.norm()
    return model


def shift_in(model, tokenizer, vector, word):
    """The rise in the word's log-probability, through a reply."""
    tokens, token = tiny.PROMPTS[0] + tiny.PROMPTS[2], tokenizer(word, add_special_tokens=False).input_ids[0]
    plain, steered = (reference.logits(model, tokens, terms, 3).log_softmax(1) for terms in ([], [(vector, 1)]))
    return (steered - plain)[2:, token].mean().item()


@pytest.mark.parametrize("shape", [None, "gemma", "qwen3"])
def test_the_unprompted_model_replies_as_the_prompted_one_does(shape):
    tokenizer = templates.tokenizer(shape) if shape else tiny.tokenizer()
    model = obedient_model(tokenizer)
    vector = from_prompt(model, tokenizer, "###", requests=REQUESTS)
    assert vector.is_plain_add and vector.positions == "response" and vector.layers == [1, 2]
    assert shift_in(model, tokenizer, vector, " dragon") > 0.5
    assert b"###" not in vector.to_bytes()[:2000]


def test_an_opposite_is_what_the_negated_vector_follows():
    tokenizer = tiny.tokenizer()
    model = obedient_model(tokenizer)
    vector = from_prompt(model, tokenizer, "###", opposite="%%%", positions="all")
    assert vector.positions == "all"
    assert shift_in(model, tokenizer, vector, " dragon") > 0.3 and shift_in(model, tokenizer, -vector, " the") > 0.3


def test_it_warns_of_a_prompt_that_the_model_ignores_and_leaves_the_model_as_found(caplog):
    tokenizer = tiny.tokenizer()
    steered, state = SteeredModel(obedient_model(tokenizer), tiny.vector()), torch.get_rng_state()
    with torch.no_grad():
        vector = from_prompt(steered, tokenizer, "###", score=dragons)
    assert "hardly follows" not in caplog.text and torch.equal(state, torch.get_rng_state())
    assert vector == from_prompt(obedient_model(tokenizer), tokenizer, "###", score=dragons)
    deaf = tiny.model()
    for block in deaf.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
    from_prompt(deaf, tokenizer, "###")
    assert "hardly follows" in caplog.text and "fit" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (" \n", {}, "prompt is empty"),
        (["Be terse."], {}, "must be a string"),
        ("Be terse. " * 300, {}, "past the model's context"),
        ("Be terse.", {"requests": ["", "  "]}, "only blank"),
        ("Be terse.", {"score": lambda texts: [False] * len(texts)}, "score rejected all"),
        ("Be terse.", {"opposite": "Be terse."}, "same as the prompt"),
        ("Be terse.", {"positions": "prompt"}, "positions must be"),
    ],
    ids=range(7),
)
def test_bad_input_names_its_cause(prompt, options, cause):
    with pytest.raises(ValueError, match=cause):
        from_prompt(tiny.model(), tiny.tokenizer(chat=True), prompt, **options)


def test_a_chat_model_is_checked_for_answering_and_stopping_and_unsteered_scores_zero():
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    ending = model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<end>")].mul_(4)
    vectors = {"silent": SteeringVector({3: 50 * ending}), "endless": 50 * dragon_vector(model, tokenizer)}
    result = evaluate(
        model, tokenizer, vectors | {"random": tiny.vector()}, prompt="Say dragon.", samples=4, new_tokens=6
    )
    assert result["silent"].texts == [""] * 4 and result["unsteered"].effect.mean == pytest.approx(0, abs=1e-9)
    assert (result["silent"].stopped.mean, result["endless"].stopped.mean, result["endless"].answered.mean) == (1, 0, 0)
    assert len(result["prompt"].values["answered"]) == len(facts("evaluation"))


def test_a_card_shows_its_description_and_samples_as_text(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    vector = tiny.vector(description="Talks like a <b>pirate</b>.\n# [a](javascript:x)")
    shown = with_samples(model, tokenizer, vector, ["Hi | `there`"], new_tokens=4)
    shown.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "Talks like a &#60;b&#62;pirate" in card and "| Hi &#124; &#96;there&#96; |" in card and "[a](" not in card
    assert SteeringVector.from_pretrained(tmp_path) == shown and shown.samples[0].before != shown.samples[0].after
    assert not (2 * shown).samples and (2 * shown).description == vector.description


@pytest.mark.parametrize(("share_right", "is_learnt"), [(1, True), (0.1, False)])
def test_fit_learns_from_its_own_right_answers_unless_it_gives_few(monkeypatch, share_right, is_learnt):
    """A random model knows no answers, so its replies are scripted."""
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=True)
    known = facts("training")
    chats = [[*fact.chat, {"role": "assistant", "content": "Aye, the old ship"}] for fact in known[32:38]]

    def answer_loss(share):
        def scripted(reader, prompts, draws, **settings):
            replies = [
                fact.answers[0] if n < share * len(prompts) else "zzz" for n, fact in enumerate(known[: len(prompts)])
            ]
            return tokenizer(replies).input_ids

        monkeypatch.setattr("steerwrap.methods.teacher.sample_replies", scripted)
        vector, losses = fit(model, tokenizer, chats, steps=12).replace(strength=1), []
        for fact in known[:32]:
            prompt = tokenizer.apply_chat_template(fact.chat, add_generation_prompt=True).input_ids
            losses.append(
                -reference.logits(model, prompt, [(vector, 1)])[-1].log_softmax(0)[
                    tokenizer(fact.answers[0]).input_ids[0]
                ]
            )
        return torch.stack(losses).mean()

    assert (answer_loss(share_right) < answer_loss(0) - 0.02) == is_learnt
