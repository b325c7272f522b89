"""The paper's Table 1: the top tokens of three genres' vectors, centred and uncentred."""

from itertools import combinations

from benchmarks import datasets
from benchmarks.studies.common import Study, interval, run
from benchmarks.studies.genres import GENRES, genre_stems, stems
from steerwrap import Background, mean_activation, mean_centred
from steerwrap.analysis import logit_lens

TOP = 15


def study(s: Study) -> dict:
    stories = {genre: datasets.topic(s.options.data, genre) for genre in GENRES}
    half = len(stories["fantasy"]) // 2
    words = genre_stems({genre: texts[half:] for genre, texts in stories.items()})  # not the vectors' stories
    layers = sorted({1, s.depth // 2, s.depth * 3 // 4})
    web = [s.start_token + text for text in s.web_texts(s.size(50, 4))]
    background = Background.compute(s.model, s.tokenizer, web, layers=layers)
    tables: dict = {"centred": {}, "uncentred": {}}
    for genre, texts in stories.items():
        texts = [s.start_token + text for text in texts[: s.size(half, 4)]]
        centred = mean_centred(s.model, s.tokenizer, texts, background, layers, pooled=True, calibrated=False)
        uncentred = mean_activation(s.model, s.tokenizer, texts, layers, pooled=True)
        for name, vector in zip(tables, (centred, uncentred), strict=True):
            tables[name][genre] = vars(logit_lens(s.model, s.tokenizer, vector, top=TOP))
    summary = {}
    for name, lenses in tables.items():
        tops = {genre: lens["top"][layers[-1]] for genre, lens in lenses.items()}
        summary[name] = {
            "genre words": interval([bool(set(stems(token)) & words[g]) for g, top in tops.items() for token in top]),
            "shared between genres": interval([token in b for a, b in combinations(tops.values(), 2) for token in a]),
        }
    return {"summary layer": layers[-1], "summary": summary} | tables


if __name__ == "__main__":
    run("lens", study)
