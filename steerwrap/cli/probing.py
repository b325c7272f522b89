"""The command that fits a probe, and scores texts with one."""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerwrap.cli import options, vectors


def probe(
    loading: options.ModelOptions,
    source: options.DataOptions,
    out: Annotated[Path | None, Option(help="Fit a probe to --texts, and save it in this folder.")] = None,
    saved: Annotated[str | None, Option("--probe", help="Score --texts with this probe: a folder or a Hub id.")] = None,
    negatives: Annotated[Path | None, Option(help="Texts that it mustn't match. By default, built-in ones.")] = None,
    layers: options.Layers = None,
    false_alarm_rate: Annotated[
        float | None, Option(help="Set the threshold so that this share of negatives passes it.")
    ] = None,
    description: Annotated[str | None, Option(help="Text for the probe's card.")] = None,
    as_json: options.AsJson = False,
    seed: options.Seed = 0,
) -> None:
    """Fit a probe that recognises texts like yours, or score a file of texts with one."""
    import steerwrap

    if not source.texts or (out is None) == (saved is None):
        raise ValueError("Give --texts, with either --out to fit a probe or --probe to score them.")
    texts, template = source.load(), loading.template_variables
    if out is None:
        if negatives or layers or description or false_alarm_rate is not None:
            raise ValueError("--negatives, --layers, --false-alarm-rate and --description go with --out.")
        loaded = steerwrap.Probe.from_pretrained(vectors.Named.of(str(saved)).source)
        both = vectors.with_recorded_model(loading, loaded).load()
        scores = loaded.score(*both, texts, chat_template_kwargs=template).tolist()
        shown = [text if isinstance(text, str) else text[-1]["content"] for text in texts]
        rows = [
            {"score": score, "positive": score >= loaded.threshold, "text": text}
            for text, score in zip(shown, scores, strict=True)
        ]
        options.print_rows(rows, as_json=as_json)
        return
    others = steerwrap.read_texts(negatives, encoding=source.encoding) if negatives else None
    options.check_out(out)
    fitted = steerwrap.fit_probe(
        *loading.load(),
        texts,
        others,
        layers=options.parse_layers(layers),
        false_alarm_rate=false_alarm_rate,
        description=description,
        chat_template_kwargs=template,
        seed=seed,
    )
    fitted.save_pretrained(out)
    print(
        f"Saved {out}: layer {fitted.layer}, threshold {fitted.threshold:.3g}. On held-out texts it found "
        f"{fitted.scores['hit_rate']:.0%} of the positives, with {fitted.scores['false_alarm_rate']:.1%} false alarms."
    )
