"""Labels pair by label: levels by value, columns by name and rows by index."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from jax.scipy import stats
from support import LINE, close, reals

import estimax as ex
from estimax import families

ARMS = {"arm": list("ccctttt"), "y": [4.1, 5, 4.6, 7.2, 6.1, 8.3, 6.9]}
MEANS = ex.Model(lambda p, d: dist.Normal(p.m[d.g], 1), {"m": ex.Real(shape=3)}, observed="y")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=24), "g": np.repeat(list("abcdef"), 4)})
TABLE["y"] = TABLE.x + np.repeat(RNG.normal(size=6), 4) + RNG.normal(0, 0.3, 24)


def shifted(is_treated):
    return ex.Model(
        lambda p, d: dist.Normal(p.m + 2 * is_treated(d), p.s[d.arm]),
        {"m": ex.Real(init=4.5), "s": ex.Positive(shape=2)},
        observed="y",
    )


@pytest.mark.parametrize(
    "is_treated",
    [
        lambda d: d.arm == "t",
        lambda d: jax.vmap(lambda arm: "c" != arm)(d.arm[:]),  # noqa: SIM300
    ],
)
def test_text_can_be_compared(is_treated):
    model = shifted(is_treated)
    fit = ex.mle(model, ARMS)
    close(fit.params.m, 4.673827)
    close(ex.predict(fit, {"arm": ["t"]}).mean, [6.673827])
    close(model.log_likelihood(fit.params, ARMS), fit.log_likelihood)


@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_labels_that_spell_numbers_can_be_compared(kind):
    model = ex.Model(lambda p, d: -((d.y - p.m) ** 2) * (d.arm == "07"), reals("m"))
    close(ex.mle(model, ARMS | {"arm": kind(["03"] * 3 + ["07"] * 4)}).params.m, 7.125)
    indexed = shifted(lambda d: d.arm == "7")
    data = ARMS | {"arm": pd.Categorical([3] * 3 + [7] * 4)}
    close(ex.mle(indexed, data).params.m, 4.673827)


def test_a_label_has_the_code_that_it_has_in_these_data():
    helper = jax.jit(lambda arm: arm == "t")
    model = ex.Model(lambda p, d: -((d.y - p.m) ** 2) * helper(d.arm), reals("m"))
    close(ex.mle(model, ARMS).params.m, 7.125)
    close(ex.mle(model, ARMS | {"arm": list("zzztttt")}).params.m, 7.125)
    assert helper(1) is not None and not helper(1)  # outside a model, JAX is as it was


@pytest.mark.parametrize(
    ("is_treated", "message"),
    [
        (lambda d: d.arm == "T", "label 'T', but column 'arm' has 'c', 't'"),
        (lambda d: d.arm[:] == "x", "label 'x'"),
        (lambda d: d.y == "t", "column 'y' with 't', but it holds numbers"),
        (lambda d: d.arm > "c", "no order"),
    ],
)
def test_a_comparison_that_has_no_meaning_is_an_error(is_treated, message):
    with pytest.raises(ex.DataError, match=message):
        ex.mle(shifted(is_treated), ARMS)


GRADES = "low low medium low low medium high medium medium high medium high".split()
ORDER = ["low", "medium", "high"]
ORDINAL = ex.Model(
    lambda p, d: dist.OrderedLogistic(p.b * d.x, p.cuts),
    {"b": ex.Real(), "cuts": ex.Ordered(2)},
    observed="y",
)
DECLARED = pd.Categorical(GRADES, ORDER, ordered=True)


@pytest.mark.parametrize(
    "y",
    [DECLARED, pd.Series(DECLARED), pl.Series(GRADES, dtype=pl.Enum(ORDER)), pa.array(DECLARED)],
)
def test_ordered_classes_keep_their_order(y):
    fit = ex.mle(ORDINAL, {"x": np.arange(12), "y": y})
    close([fit.params.b, fit.log_likelihood], [0.636889, -8.431612])
    assert ex.predict(fit, {"x": [1]}).classes == ORDER


@pytest.mark.parametrize("y", [GRADES, pd.Categorical(GRADES)])
def test_classes_without_an_order_are_not_ranked(y):
    bare = ex.Model(lambda p, d: ORDINAL.log_density(p, d).log_prob(d.y), ORDINAL.params)
    for model in (ORDINAL, bare, LINE):
        with pytest.raises(ex.DataError, match="Declare their order"):
            ex.mle(model, {"x": np.arange(12), "y": y})


def test_ordered_labels_can_be_compared_and_grouped():
    model = ex.Model(lambda p, d: -((d.x - p.m) ** 2) * (d.y >= "medium"), reals("m"))
    data = {"x": np.arange(12), "y": DECLARED}
    close(ex.mle(model, data).params.m, np.arange(12)[DECLARED >= "medium"].mean())
    fits = ex.mle(ex.Model(lambda p, d: -((d.x - p.m) ** 2), reals("m")), data, by="y")
    assert list(fits.groups.y) == ORDER


@pytest.mark.parametrize(
    "twin",
    [
        "north",
        "North.",
        "Nor th",
        "\uff2eorth",
        "North\u200b",
        "North\0",
        "\x1b[1mNorth\x1b[0m",
        "**North**",
        "<b>North</b>&nbsp;",
    ],
)
def test_look_alikes_are_named(twin):
    table = pd.DataFrame({"g": ["North", twin, "South", "South"], "y": [1.0, 2, 3, 5]})
    attempts = [
        lambda: ex.mle(MEANS, table),
        lambda: families.linear_regression("y ~ g", table),
        lambda: ex.mle(families.normal(observed="y"), table, by="g"),
        lambda: ex.robust(ex.mle(families.normal(observed="y"), table), cluster="g"),
    ]
    for attempt in attempts:
        with pytest.raises(ex.DataError, match=r"'North'.*keep them apart"):
            attempt()
    close(sorted(ex.mle(MEANS, table.astype({"g": "category"})).params.m), [1, 2, 4])


def test_a_matrix_pairs_its_columns_by_name():
    frame = pd.DataFrame({"age": [30.0, 40, 55, 61], "dose": [1.0, 0, 2, 5]})
    y = np.array([3.0, 4, 8, 11])
    model = families.linear_regression(2, intercept=False)
    fit = ex.mle(model, {"X": frame, "y": y})
    expected = frame @ np.linalg.lstsq(frame, y)[0]
    for new in (frame[["dose", "age"]], pl.DataFrame({"id": list("abcd")} | frame.to_dict("list"))):
        close(ex.predict(fit, {"X": new}).mean, expected)
    with pytest.raises(ex.DataError, match="lacks 'dose'"):
        ex.predict(fit, {"X": frame.rename(columns={"dose": "mg"})})
    both = [{"X": frame, "y": y}, {"X": frame[["dose", "age"]], "y": y}]
    close(*ex.mle(model, both, batch=True).params.beta)


@pytest.mark.parametrize("fitted", [[0, 1, 2], pd.Categorical([0, 1, 2]), ["0", "1", "2"]])
def test_levels_pair_by_value_whatever_their_type(fitted):
    fit = ex.mle(MEANS, {"g": fitted, "y": [10.0, 20, 30]})
    for new in (pd.Categorical([2, 1]), [2.0, 1.0], pl.Series(["2", "1"], dtype=pl.Categorical)):
        close(ex.predict(fit, {"g": new}).mean, [30, 20])
    with pytest.raises(ex.DataError, match="column 'g'"):
        ex.predict(fit, {"g": ["b", "a"]})


def test_a_formula_reads_new_data_as_it_read_its_table():
    table = pd.DataFrame({"x": [1, 2, 4, 4], "g": pd.Categorical([5, 7, 5, 7]), "y": [1, 4, 2, 6]})
    fit = ex.mle(families.linear_regression("y ~ x + g", table), table)
    new = pd.DataFrame({"x": pd.Categorical([4, 2]), "g": [7, 7]})
    close(ex.predict(fit, new).mean, smf.ols("y ~ x + g", table).fit().fittedvalues[[3, 1]])


def test_columns_that_index_one_axis_share_their_codes():
    games = {"home": list("abca"), "away": list("bcbc"), "y": [1.0, 2.0, -2.0, 3.0]}
    model = ex.Model(
        lambda p, d: -((d.y - p.skill[d.home] + p.skill[d.away]) ** 2), {"skill": ex.Real(shape=3)}
    )
    close(ex.mle(model, games, fixed={"skill[2]": 0}).params.skill, [3, 2, 0])


def clustered(table):
    fit = smf.ols("y ~ x", table).fit(
        cov_type="cluster", cov_kwds={"groups": table.g.factorize()[0]}
    )
    return fit.bse["x"] * np.sqrt((len(table) - 2) / (len(table) - 3))  # the scale counts too


def test_clusters_and_weights_pair_by_index():
    fit, shuffled = ex.mle(LINE, TABLE), TABLE.sample(frac=1, random_state=1)
    close(ex.robust(fit, cluster=shuffled.g, correction=True).stderr.b, clustered(TABLE))
    weights = pd.Series(np.arange(24) % 3)
    expected = ex.mle(LINE, TABLE.loc[TABLE.index.repeat(weights)]).params.b
    close(ex.mle(LINE, shuffled, frequency_weights=weights).params.b, expected)
    with pytest.raises(ex.DataError, match="repeated or missing labels"):
        ex.robust(fit, cluster=shuffled.g.set_axis(shuffled.index // 2))


def test_series_pair_by_index_if_the_order_is_clear():
    formula = families.linear_regression("y ~ x", TABLE)
    x, y = TABLE.x.sample(frac=1, random_state=1), TABLE.y
    close(ex.mle(formula, {"x": x, "y": y}).params.beta, np.polyfit(TABLE.x, y, 1)[:1])
    for other in ({"y": y[::-1]}, {"y": y, "z": np.zeros(24)}):
        with pytest.raises(ex.DataError, match="different order"):
            ex.mle(LINE, {"x": x} | other)


@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("renumbered", [False, True])
def test_a_frame_sorted_in_place_after_the_fit(renumbered):
    table = TABLE.copy()
    fit = ex.mle(LINE, table)
    table.sort_values("x", inplace=True, ignore_index=renumbered)
    close(ex.robust(fit, cluster="g", correction=True).stderr.b, clustered(TABLE))
    if not renumbered:
        close(ex.robust(fit, cluster=table.g, correction=True).stderr.b, clustered(TABLE))
    with pytest.raises(ex.DataError, match="sorted or dropped in place"):
        ex.robust(fit, cluster=table.g if renumbered else table.g.to_numpy())


def test_a_cluster_column_may_be_added_after_the_fit():
    table = TABLE.drop(columns="g")
    fit = ex.mle(LINE, table)
    table["g"] = TABLE.g
    close(ex.robust(fit, cluster="g", correction=True).stderr.b, clustered(TABLE))


IDS = [2**53, 2**53 + 1, None, 2**53, 2**53 + 1]


@pytest.mark.parametrize("ids", [pd.array(IDS, "Int64"), pl.Series(IDS), pa.array(IDS), IDS])
def test_large_identifiers_stay_apart(ids):
    data = {"id": ids, "y": [1.0, 10, 99, 3, 14]}
    model = ex.Model(lambda p, d: stats.norm.logpdf(d.y, p.m), reals("m"))
    fits = ex.mle(model, data, by="id", missing="drop")
    assert list(fits.groups.id) == IDS[:2]
    close(fits.params.m, [2, 12])
    formula = families.linear_regression("y ~ C(id)", data)
    close(ex.mle(formula, data, missing="drop").params.beta, [10])
    assert families.linear_regression([], data, groups="id").params.effect.shape == (2,)


def test_arrow_dictionaries_in_pandas():
    kind = pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))
    table = pd.DataFrame({"g": pd.Series(list("cabc"), dtype=kind), "y": [3.0, 1, 2, 5]})
    close(ex.mle(MEANS, table).params.m, [1, 2, 4])


def test_a_dot_stands_for_the_other_columns():
    fit = ex.mle(families.linear_regression("y ~ .", TABLE), TABLE)
    close(fit.params.beta, smf.ols("y ~ g + x", TABLE).fit().params[1:])
    grouped = families.linear_regression("np.exp(y) ~ .", TABLE, groups="g")
    assert grouped.params.beta.levels == ("x",)


def test_a_gap_in_a_predictor_is_blamed_on_its_column():
    table = TABLE.assign(x=TABLE.x.where(TABLE.index != 3))
    with pytest.raises(ex.DataError, match="missing values in column 'x', row 3"):
        ex.mle(families.linear_regression("y ~ g + np.exp(x)", table), table)
    with pytest.raises(ex.DataError, match="column 'x' has inf in row 3"):
        ex.mle(families.linear_regression("y ~ g + x", TABLE), table.fillna(np.inf))


def test_a_level_may_occur_in_incomplete_rows_alone():
    table = pd.concat([TABLE, pd.DataFrame({"g": ["total"], "y": [9.0]})], ignore_index=True)
    fit = ex.mle(families.linear_regression("y ~ g + x", table), table, missing="drop")
    close(fit.params.beta, smf.ols("y ~ g + x", TABLE).fit().params[1:])


def test_typeset_signs_are_read():
    close(ex.moments(["\u22121.5", "\uff12\uff0e\uff15"]).mean, 0.5)


def test_values_for_named_entries_pair_by_name():
    table = TABLE.assign(z=jnp.cos(TABLE.x.to_numpy()))
    model = families.linear_regression(["x", "z"])
    fit = ex.mle(model, table, fixed={"beta": pd.Series({"z": 2.0, "x": 1.0})})
    close(fit.params.beta, [1, 2])


def test_values_for_entries_that_a_column_indexes_pair_by_its_labels():
    data, values = {"g": list("cab"), "y": [0.0, 0, 0]}, pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
    close(ex.mle(MEANS, data, fixed={"m": values}).params.m, [1, 2, 3])
    close(ex.predict(MEANS, data, params={"m": values}).mean, [3, 1, 2])


def test_indexes_that_overlap_in_part_are_refused():
    with pytest.raises(ex.DataError, match="only some labels in common"):
        ex.mle(LINE, {"x": TABLE.x.drop(3), "y": TABLE.y.drop(20)})
    with pytest.raises(ex.DataError, match="missing labels"):
        ex.robust(ex.mle(LINE, TABLE[1:]), cluster=TABLE.g[:-1])


def test_the_log_likelihood_does_not_guess_at_an_absent_level():
    params, y = {"m": [1.0, 2.0, 3.0]}, [2.0, 3.0]
    declared = {"g": pd.Categorical(["b", "c"], list("abc")), "y": y}
    close(MEANS.log_likelihood(params, declared), -np.log(2 * np.pi))
    with pytest.raises(ex.DataError, match="more labels than column 'g'"):
        MEANS.log_likelihood(params, {"g": ["b", "c"], "y": y})


def test_digits_that_are_labels_in_a_formula():
    y = [1.0, 5, 2, 2, 6, 4]
    zips = {"g": ["02139", "10001", "94110"] * 2, "y": y}
    close(ex.mle(families.linear_regression("y ~ g", zips), zips).params.beta, [4, 1.5])
    versions = {"g": ["1.1", "1.10", "2"] * 2, "y": y}
    close(ex.mle(families.linear_regression("y ~ C(g)", versions), versions).params.beta, [4, 1.5])
    with pytest.raises(ex.DataError, match="one number in several ways"):
        families.linear_regression("y ~ g", versions)


def test_signs_that_are_no_markup_keep_labels_apart():
    labels = ["*", "**", "***", "<5", ">5", "<NA>", "<none>", "a", "a*", "a**", "R&D", "RD"]
    table = pd.DataFrame({"g": labels * 2, "y": np.arange(24.0)})
    assert set(ex.mle(families.normal(observed="y"), table, by="g").groups.g) == set(labels)
