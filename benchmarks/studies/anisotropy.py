"""The paper's Appendix A: the mean cosine between activations, by layer."""

from benchmarks.studies.common import Study, interval, run
from steerwrap.analysis import anisotropy

PARTS = 5


def study(s: Study) -> dict:
    texts = s.web_texts(s.size(50, 2 * PARTS), characters=450)
    curves = anisotropy(s.model, s.tokenizer, texts)
    figure = curves.plot()
    figure.axes[0].set(title=s.options.model)
    figure.savefig(s.path(".png"))
    # The interval is over disjoint parts of the texts.
    parts = [anisotropy(s.model, s.tokenizer, texts[part::PARTS]) for part in range(PARTS)]
    means = {name: interval([sum(part[name].values()) / s.depth for part in parts]) for name in curves}
    return {"mean over layers": means} | curves


if __name__ == "__main__":
    run("anisotropy", study)
