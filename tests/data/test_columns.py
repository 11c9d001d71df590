"""Data as people hold it gives the clean result, or an error that names the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy import stats
from support import GAMMA, LINE, NORMAL, close

import estimax as ex

X, Y = np.array([0, 1, 1, 0, 1, 0, 1, 1]), np.array([3, 9, 7, 4, 120, 1, 8, 6])
CLEAN = {"x": X * 1.0, "y": Y * 1.0}
NOISE = {
    "note": list("abcdefgh"),
    "when": pd.date_range("2020-01-01", periods=8),
    "gap": [None] * 8,
}
GROUPS = ex.Model(lambda p, d: stats.norm.logpdf(d.y, p.m[d.g]), {"m": ex.Real(shape=2)})
LABELS = np.where(X, "treated", "control")

FORMS = {
    "lists": {"x": X.tolist(), "y": Y.tolist()},
    "small types": {"x": X.astype(bool), "y": Y.astype(np.int8)},
    "float32": {"x": X.astype(np.float32), "y": Y.astype(np.float32)},
    "masked": {"x": np.ma.array(X), "y": np.ma.array(Y, mask=False)},
    "series": {"x": pl.Series(X), "y": pd.Series(Y)},
    "records": np.rec.fromarrays([X, Y], names="x,y"),
    "pandas": pd.DataFrame(CLEAN | NOISE).sample(frac=1, random_state=0),
    "nullable": pd.DataFrame({"x": pd.array(X == 1, "boolean"), "y": pd.array(Y, "Int64")}),
    "categorical": pd.DataFrame({"x": pd.Categorical(LABELS, ["treated", "control"]), "y": Y}),
    "numbers as text": pd.DataFrame({"x": X, "y": Y.astype(str)}),
    "polars": pl.DataFrame({"x": X == 1, "y": Y, "note": NOISE["note"]}),
    "arrow": pa.table({"x": pa.array(LABELS).dictionary_encode(), "y": Y, "gap": NOISE["gap"]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_agree(form):
    close(ex.mle(LINE, FORMS[form]).to_frame(), ex.mle(LINE, CLEAN).to_frame(), 1e-9)


@pytest.mark.parametrize(
    "g",
    [
        X.astype(np.uint8),
        X * 1.0,
        X == 1,
        LABELS,
        pd.Series(LABELS, dtype="category"),
        pl.Series(LABELS, dtype=pl.Categorical),
    ],
    ids=["uint8", "float", "bool", "text", "pandas", "polars"],
)
def test_indices(g):
    close(ex.mle(GROUPS, {"y": Y, "g": g}).params.m, [Y[X == 0].mean(), Y[X == 1].mean()], 1e-8)


def test_flags_stay_logical_and_integers_do_not_overflow():
    model = ex.Model(
        lambda p, d: jnp.where(~d.skip, -((d.y**12 / 1e24 - p.m) ** 2), 0), {"m": ex.Real()}
    )
    close(
        ex.mle(model, {"skip": X == 0, "y": Y}).params.m, np.mean(CLEAN["y"][X == 1] ** 12) / 1e24
    )


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pd.array([1, 2, None, 4, 5, 6, 7, 8], "Int64"), "missing values in column 'y', row 2"),
        (pl.Series([1, 2, None, 4, 5, 6, 7, 8]), "missing values in column 'y', row 2"),
        (np.ma.masked_equal(Y, 7), "missing values in column 'y', row 2"),
        ([1, 2, None, 4, 5, 6, 7, 8], "missing values in column 'y', row 2"),
        ([1, np.inf, 3, 4, 5, 6, 7, 8], "column 'y' has inf in row 1"),
        (["1", "2", "3,5", "4", "5", "6", "7", "8"], r"column 'y' has '3,5' \(row 2\)"),
        (pd.Series(NOISE["when"]), "column 'y' holds Datetime"),
        (
            Y[:5],
            r"'x' has shape \(8,\).*'y' has shape \(5,\)",
        ),
        ([], "empty"),
    ],
)
def test_bad_columns(y, message):
    with pytest.raises(ex.DataError, match=message):
        ex.mle(LINE, {"x": X, "y": y})


def test_fractional_and_negative_indices():
    with pytest.raises(ex.DataError, match=r"'g' has 0\.5 in row 0"):
        ex.mle(GROUPS, {"y": Y, "g": np.r_[0.5, X[1:]]})
    with pytest.raises(ex.DataError, match="'g' has -1 in row 7"):
        ex.mle(GROUPS, {"y": Y, "g": np.r_[X[:-1], -1]})


@pytest.mark.slow
def test_impossible_rows_keep_their_numbers():
    with pytest.raises(ex.DataError, match=r"row 3 cannot occur.* has -2"):
        ex.mle(GAMMA, [1, np.nan, 2, -2, 3], missing="drop")


@pytest.mark.slow
def test_a_bad_start_is_not_blamed_on_the_data():
    model = ex.Model(lambda p, y: y * jnp.log(p.rate) - p.rate, {"rate": ex.Real(init=-5)})
    close(ex.mle(model, Y).params.rate, Y.mean())


def test_a_table_as_a_matrix():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.m), {"m": ex.Real(shape=2)})
    close(ex.mle(model, pd.DataFrame(CLEAN)).params.m, [X.mean(), Y.mean()])


def test_bad_weights():
    with pytest.raises(ex.DataError, match="not negative: see row 1"):
        ex.mle(NORMAL, [1, 2, 3], frequency_weights=[1, -1, 1])
    with pytest.raises(ex.DataError, match="3 observations"):
        ex.mle(NORMAL, [1, 2, 3], sampling_weights=[1, 1])


def test_categories_in_arithmetic():
    numbers = pd.DataFrame({"x": pd.Categorical(10 * X + 5), "y": Y})
    close(ex.mle(LINE, numbers).params.b, ex.mle(LINE, CLEAN).params.b / 10)
    with pytest.raises(ex.DataError, match="'10,5'"):
        ex.mle(LINE, numbers.assign(x=pd.Categorical(np.where(X, "3,5", "10,5"))))
    compared = ex.Model(
        lambda p, d: -((d.y - p.a * (1 + (d.x == "treated"))) ** 2), {"a": ex.Real()}
    )
    close(ex.mle(compared, FORMS["categorical"]).params.a, Y @ (1 + X) / np.sum((1 + X) ** 2))


@pytest.mark.slow
def test_series_as_options():
    table = pd.DataFrame({"y": Y, "g": ["c", "c", "a", "a", "b", "b", "b", None]})
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, p.m, p.s), {"m": ex.Real(), "s": ex.Positive()}
    )
    fits = ex.mle(
        model, table, by="g", missing="drop", fixed={"s": pd.Series({"c": 3, "a": 1, "b": 2})}
    )
    close([fits.params.s, fits.params.m], [[1, 2, 3], [5.5, 43, 6]])
    assert "Dropped 1 row" in fits.message


def test_untidy_labels():
    spaced = [" " * (i % 2) + label for i, label in enumerate(LABELS)]
    close(ex.mle(GROUPS, {"y": Y, "g": spaced}).params.m, [Y[X == 0].mean(), Y[X == 1].mean()])
    with pytest.raises(ex.DataError, match="3 labels: 'contol', 'control', 'treated'"):
        ex.mle(GROUPS, {"y": Y, "g": ["contol", *LABELS[1:]]})


def test_text_that_lacks_a_level_is_refused_where_no_fit_knows_the_labels():
    model = ex.Model(
        lambda p, d: dist.Normal(p.effect[d.g], 1), {"effect": ex.Real(shape=3)}, observed="y"
    )
    params = {"effect": [1.0, 2.0, 3.0]}
    close(ex.predict(model, {"g": ["c", "a", "b"]}, params=params).mean, [3, 1, 2])
    declared = pd.Series(pd.Categorical(["c", "b"], list("abc")))
    close(ex.predict(model, {"g": declared}, params=params).mean, [3, 2])
    with pytest.raises(ex.DataError, match="more labels than column 'g'"):
        ex.predict(model, {"g": ["c", "b"]}, params=params)
    with pytest.raises(ex.DataError, match="more labels than column 'g'"):
        ex.simulate(model, params, {"g": ["c", "b"]})


GAPPY = ["b", None, "a", "b", "a", "c", "c"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"g": GAPPY}),
        pd.DataFrame({"g": pd.Categorical(GAPPY)}),
        pl.DataFrame({"g": GAPPY}),
        pl.DataFrame({"g": GAPPY}, schema={"g": pl.Categorical}),
        pa.table({"g": GAPPY}),
        pa.table({"g": pa.array(GAPPY, pa.string_view())}),
        pa.table({"g": pa.array(GAPPY).dictionary_encode()}),
    ],
)
def test_a_row_without_a_label_joins_no_group(table):
    model = ex.Model(lambda p, d: stats.norm.logpdf(d.y, p.m), {"m": ex.Real()})
    data = {"g": table["g"], "y": [1, 99, 2, 3, 6, 7, 9]}
    with pytest.raises(ex.DataError, match="missing labels in column 'g', row 1"):
        ex.mle(model, data, by="g")
    fits = ex.mle(model, data, by="g", missing="drop")
    assert list(fits.groups.g) == ["a", "b", "c"]
    close(fits.params.m, [4, 2, 8])
