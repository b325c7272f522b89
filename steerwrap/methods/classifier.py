"""Logistic regression on hidden states, with its layer and threshold chosen by cross-validation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from steerwrap.methods.config import PROBE
from vector_hub import SteeringError

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
Numbers = NDArray[np.integer]


def check_enough(positives: int, negatives: int) -> None:
    for name, count in (("positives", positives), ("negatives", negatives)):
        if count < PROBE.least_texts:
            raise SteeringError(
                f"There are too few {name}: give {PROBE.least_texts} or more different ones, not {count}."
            )


class Linear(NamedTuple):
    weight: Floats
    bias: float

    @classmethod
    def fitted(cls, states: Floats, labels: Mask) -> Linear:
        """On standardised states, since a few dimensions are many times larger than the rest."""
        scaler = StandardScaler().fit(states)
        regression = LogisticRegression(alpha=PROBE.penalty, class_weight="balanced", max_iter=500)
        regression.fit(scaler.transform(states), labels)
        weight = regression.coef_[0] / scaler.scale_
        return cls(weight, float(regression.intercept_[0] - weight @ scaler.mean_))


class HeldOut(NamedTuple):
    """Each example's logit at each layer, from a fit that never saw its text."""

    logits: Floats  # [layers, examples]
    labels: Mask
    texts: Numbers  # the number of each example's text
    folds: Numbers

    @classmethod
    def of(cls, states: Floats, labels: Mask, texts: Numbers, seed: int) -> HeldOut:
        """`states` is `[layers, examples, width]`."""
        check_enough(len(set(texts[labels])), len(set(texts[~labels])))
        logits, folds = np.zeros(states.shape[:2]), np.zeros_like(texts)
        splitter = StratifiedGroupKFold(PROBE.folds, shuffle=True, random_state=seed % 2**32)
        for fold, (seen, unseen) in enumerate(splitter.split(labels, labels, texts)):
            folds[unseen] = fold
            for index, own in enumerate(states):
                weight, bias = Linear.fitted(own[seen], labels[seen])
                logits[index, unseen] = own[unseen] @ weight + bias
        return cls(logits, labels, texts, folds)

    def only(self, kept: Mask) -> HeldOut:
        return HeldOut(self.logits[:, kept], self.labels[kept], self.texts[kept], self.folds[kept])

    def areas(self) -> list[float]:
        """Under each layer's ROC curve."""
        return [float(roc_auc_score(self.labels, logits)) for logits in self.logits]

    def choose(self, false_alarm_rate: float | None) -> tuple[int, float]:
        """The index of the best layer, and the logit at which to divide its scores."""
        losses = np.logaddexp(0, np.where(self.labels, -self.logits, self.logits))
        index = int((losses[:, self.labels].mean(1) + losses[:, ~self.labels].mean(1)).argmin())
        positives, negatives = self.logits[index, self.labels], self.logits[index, ~self.labels]
        if false_alarm_rate is not None:
            return index, float(np.quantile(negatives, 1 - false_alarm_rate, method="higher")) + 1e-4
        tails = np.quantile(positives, PROBE.positive_tail), np.quantile(negatives, 1 - PROBE.negative_tail)
        return index, float(np.mean(tails))

    def rates(self, false_alarm_rate: float | None) -> dict[str, float]:
        """Each fold is judged at the layer and threshold that the other folds choose."""
        margins = np.zeros(len(self.labels))
        for fold in set(self.folds):
            own = self.folds == fold
            index, limit = self.only(~own).choose(false_alarm_rate)
            margins[own] = self.logits[index, own] - limit
        area = float(roc_auc_score(self.labels, margins))
        first = np.unique(self.texts, return_index=True)[1]  # a text's other contexts aren't new evidence
        sides = margins[first][self.labels[first]], margins[first][~self.labels[first]]
        if area < PROBE.least_area or mannwhitneyu(*sides, alternative="greater").pvalue > PROBE.most_chance:
            raise SteeringError(
                f"The classes don't separate: on held-out texts the area under the ROC curve is {area:.2f}, where 0.5 "
                "is chance. Give more examples, and make sure that the positives share something that the others lack."
            )
        hits, false_alarms = (float((margins[side] >= 0).mean()) for side in (self.labels, ~self.labels))
        return {"hit_rate": round(hits, 4), "false_alarm_rate": round(false_alarms, 4), "roc_auc": round(area, 4)}
