"""From rows of statistics to fitted models, all on scikit-learn."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import chi2
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from engines.models.texture import TextureNet
from engines.training.texture.recipe import TextureRecipe

MIN_SPREAD = 0.02
"""A component that varies less is not stretched further: FP16's rounding would grow with it."""


def fisher_scores(rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """For each column, its variance between the classes over its variance within them."""
    groups = [rows[ids == class_id] for class_id in np.unique(ids)]
    between = sum(len(group) * (group.mean(axis=0) - rows.mean(axis=0)) ** 2 for group in groups)
    within = sum(len(group) * group.var(axis=0) for group in groups)
    return between / np.maximum(within, 1e-12)


@dataclass(frozen=True, eq=False)
class Reduction:
    """Min-max scaling, the best-ranked statistics, and their principal components."""

    low: np.ndarray
    high: np.ndarray
    chi_square: np.ndarray
    fisher: np.ndarray
    ranking: np.ndarray
    """The statistics' indices, the best first."""
    matrix: np.ndarray
    """From the scaled statistics to the components. A statistic that is left out has a row of zeros."""
    offset: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray, ids: np.ndarray, recipe: TextureRecipe) -> "Reduction":
        low = rows.min(axis=0)
        high = np.where(rows.max(axis=0) > low + 1e-6, rows.max(axis=0), low + 1)
        scaled = (rows - low) / (high - low)
        chi_square, fisher = np.nan_to_num(chi2(scaled, ids)[0]), fisher_scores(scaled, ids)
        places = (-np.array([chi_square, fisher])).argsort(kind="stable").argsort().sum(axis=0)
        ranking = np.lexsort((-fisher, places))
        kept = ranking[: recipe.keep]
        with np.errstate(invalid="ignore"):  # Photos that are all alike have no variance to share out.
            pca = PCA(min(recipe.components, len(kept), len(rows)), svd_solver="full").fit(scaled[:, kept])
        matrix = np.zeros((rows.shape[1], pca.n_components_))
        matrix[kept] = pca.components_.T / np.maximum(np.sqrt(pca.explained_variance_), MIN_SPREAD)
        return cls(low, high, chi_square, fisher, ranking, matrix, -scaled.mean(axis=0) @ matrix)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.low) / (self.high - self.low)).clip(0, 1) @ self.matrix + self.offset


def epochs(
    inputs: np.ndarray, ids: np.ndarray, classes: int, recipe: TextureRecipe
) -> Iterator[MLPClassifier]:
    """The same network after each epoch, up to the recipe's last."""
    network = MLPClassifier(
        (recipe.hidden,),
        activation="logistic",
        solver=recipe.optimizer.lower(),
        batch_size=min(recipe.batch, len(ids)),
        learning_rate_init=recipe.lr,
        # A plain number would give every epoch the same order.
        random_state=np.random.RandomState(recipe.seed),
    )
    for _ in range(recipe.epochs):
        with warnings.catch_warnings():
            # It would swallow Ctrl-C, and only warn.
            warnings.filterwarnings("error", "Training interrupted by user")
            try:
                network.partial_fit(inputs, ids, classes=np.arange(classes))
            except UserWarning:
                raise KeyboardInterrupt from None
        yield network


def baselines(inputs: np.ndarray, ids: np.ndarray, seed: int) -> dict[str, Any]:
    """The paper's three, with its settings."""
    models = {
        "svm": SVC(C=1.0, gamma=0.1),
        "forest": RandomForestClassifier(100, max_depth=10, random_state=seed),
        "knn": KNeighborsClassifier(min(5, len(ids))),
    }
    return {name: model.fit(inputs, ids) for name, model in models.items()}


def deployable(network: MLPClassifier, reduction: Reduction, names: Sequence[str]) -> TextureNet:
    (first, last), (first_bias, last_bias) = network.coefs_, network.intercepts_
    if len(names) == 2:  # scikit-learn then has one output: the second class's logit over the first's.
        last, last_bias = last * (-0.5, 0.5), last_bias * (-0.5, 0.5)
    arrays = {
        "0.weight": (reduction.matrix @ first).T,
        "0.bias": reduction.offset @ first + first_bias,
        "2.weight": last.T,
        "2.bias": last_bias,
    }
    model = TextureNet(names, reduction.low.tolist(), reduction.high.tolist(), len(first_bias))
    model.network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return model
