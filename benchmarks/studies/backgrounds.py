"""How much a vector depends on the length of its background's documents."""

from benchmarks import datasets
from benchmarks.studies.common import Study, run
from steerwrap import mean_centred
from steerwrap.analysis import similarity


def study(s: Study) -> dict:
    texts, layers = datasets.topic(s.options.data, "fantasy")[: s.size(32, 2)], [1, s.depth // 2]
    count = s.size(100, 2)
    web = s.web_texts(2 * count)
    backgrounds = {"short": [" ".join(text.split()[:24]) for text in web[:count]], "long": web[count:]}
    return {
        "pooled" if pooled else "default": similarity(
            {
                n: mean_centred(s.model, s.tokenizer, texts, b, layers, pooled=pooled, calibrated=False)
                for n, b in backgrounds.items()
            }
        )["short / long"]
        for pooled in (False, True)
    }


if __name__ == "__main__":
    run("backgrounds", study)
