"""`from_function` on scikit-learn, XGBoost and LightGBM. Their own `predict` is the oracle."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import smoothjax as sj
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # As for names of features.

NOISE = sj.Gaussian(0.1)
X = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
FRAME = pd.DataFrame(X, columns=["age", "net income", "debt"])
TWO = (X[:, 0] > X[:, 1]).astype(int)
THREE = np.digitize(X[:, 0], [-0.5, 0.5])
WORDS = np.array(["low", "middle", "high"])[THREE]  # Sorted, they are in another order.


def run(model, inputs, labels, **options):
    return sj.certify_dataset(
        KEY, model, inputs[:6], labels[:6], NOISE, num_samples=100, progress=False, **options
    )


@pytest.mark.parametrize(
    ("estimator", "labels"),
    [
        (HistGradientBoostingClassifier(max_iter=5), WORDS),
        (LinearSVC(), 2 * TWO - 1),  # It has no probabilities.
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.9), TWO),  # They mislead.
        (KNeighborsClassifier(), TWO.astype(bool)),
        (LogisticRegression(), THREE + 1.0),
    ],
)
def test_a_classifier_votes_as_it_predicts(estimator, labels):
    votes = sj.from_function(estimator.fit(X, labels))(X)
    np.testing.assert_array_equal(estimator.classes_[votes.argmax(1)], estimator.predict(X))


def test_its_other_methods_and_regressors_give_their_numbers():
    classifier = LogisticRegression().fit(FRAME, THREE)
    one_target = LinearRegression().fit(FRAME, X.sum(1))
    two_targets = LinearRegression().fit(FRAME, X[:, :2])
    for given, method in [
        (classifier.predict_proba, classifier.predict_proba),
        (classifier.decision_function, classifier.decision_function),
        (one_target, one_target.predict),
        (two_targets, two_targets.predict),
    ]:
        np.testing.assert_allclose(sj.from_function(given)(X), method(FRAME), atol=1e-5)


def test_the_radius_of_a_linear_classifier_is_just_under_its_distance_to_the_boundary():
    estimator = LogisticRegression().fit(X, TWO)
    distance = np.abs(estimator.decision_function(X[:6])) / np.linalg.norm(estimator.coef_)
    model = sj.from_function(estimator, independent_rows=True)
    cert = sj.certify(KEY, model, X[:6], sj.Gaussian(1.0), num_samples=10_000)
    # Up to 2 sigma, the bound at 10,000 samples gives away about 0.04 to 0.09.
    assert (cert.radius <= distance).all() and (cert.radius > distance - 0.15).all()


def test_a_pipeline_gets_its_columns_by_name_and_a_data_set_its_own_labels():
    chosen = make_column_transformer((StandardScaler(), ["age", "debt"]))
    pipeline = make_pipeline(chosen, LogisticRegression()).fit(FRAME, WORDS)
    model = sj.from_function(pipeline, independent_rows=True)
    shuffled = FRAME[["debt", "net income", "age"]].assign(name="text")
    found = run(model, shuffled, pd.Series(WORDS))
    np.testing.assert_array_equal(pipeline.classes_[found.label], WORDS[:6])
    np.testing.assert_array_equal(pipeline.classes_[found.candidate], pipeline.predict(FRAME[:6]))


def test_numbers_that_could_be_classes_or_indices_are_refused():
    model = sj.from_function(LogisticRegression().fit(X, THREE + 1), independent_rows=True)
    with pytest.raises(ValueError, match="could be those or their indices"):
        run(model, X, np.array([1, 2] * 3))
    for labels, indices in [
        (np.array([1, 2]).astype(str), [0, 1]),
        (np.eye(3)[[1, 2]], [1, 2]),
        (np.array([1, 3]), [0, 2]),  # No index is 3.
        (np.array([0, 2]), [0, 2]),  # No class is 0.
    ]:
        assert run(model, X[:2], labels).label.tolist() == indices


def test_a_log_resumes_with_the_same_fit_and_with_no_other(tmp_path):
    def search(trees):
        forest = RandomForestClassifier(trees, random_state=0)
        return GridSearchCV(forest, {"max_depth": [2]}, cv=2).fit(X, TWO)

    def resume(estimator):
        model = sj.from_function(estimator, independent_rows=True)
        return run(model, X, TWO, path=tmp_path / "run.tsv")

    first = search(5)
    resume(first)
    assert len(resume(pickle.loads(pickle.dumps(first)))) == 6
    assert len(resume(search(5))) == 6  # Only its timings differ.
    nearly = copy.deepcopy(first)
    nearly.best_estimator_.estimators_[0].tree_.threshold[0] += 1e-6
    with pytest.raises(ValueError, match="differ: weights"):
        resume(nearly)


def voting(weights):
    voters = [("linear", LogisticRegression()), ("near", KNeighborsClassifier())]
    return VotingClassifier(voters, voting="soft", weights=weights)


@pytest.mark.parametrize(
    "estimators",
    [
        (voting([5, 4]), voting([4, 5])),
        (KNeighborsClassifier(), KNeighborsClassifier(weights="distance")),
    ],
)
def test_a_log_tells_estimators_apart_by_a_list_or_a_word(estimators, tmp_path):
    first, second = (
        sj.from_function(each.fit(X, TWO), independent_rows=True) for each in estimators
    )
    run(first, X, TWO, path=tmp_path / "run.tsv")
    with pytest.raises(ValueError, match="differ: weights"):
        run(second, X, TWO, path=tmp_path / "run.tsv")


def test_scores_do_not_keep_the_names_of_an_earlier_fit():
    estimator = LogisticRegression().fit(X, np.array(["b", "c"])[TWO])
    model = sj.from_function(estimator.predict_proba)
    estimator.fit(X, np.array(["b", "a"])[TWO])
    with pytest.raises(ValueError, match="fitted again"):
        model(X)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: sj.certify(KEY, model, X, NOISE),
        lambda model: sj.certify(KEY, model.predict_proba, X, NOISE),
        lambda model: sj.certify(KEY, lambda x: model.predict_proba(x), X, NOISE),
        lambda model: sj.predict(KEY, "net.onnx", X, NOISE),
        lambda model: sj.certify_dataset(KEY, model, X, TWO, NOISE),
        lambda model: sj.certify_dataset(KEY, model, FRAME, WORDS, NOISE),
        lambda model: sj.noisy_logits(KEY, model, X, NOISE, num_samples=2),
        lambda model: sj.attack(KEY, model, X, TWO, NOISE, radius=0.1),
        lambda model: sj.fit(KEY, model, X, TWO, NOISE, epochs=1),
        lambda model: sj.Recipe(NOISE).init(model),
        lambda model: sj.quantize(KEY, model, X, NOISE),
        lambda model: sj.Cascade([model, model], [1.0]),
        lambda model: sj.from_torch(model),
        lambda model: sj.models.save("unused.safetensors", model, noise=NOISE),
    ],
)
def test_anywhere_else_an_estimator_gets_an_error_that_names_from_function(use):
    with pytest.raises(TypeError, match="from_function"):
        use(LogisticRegression().fit(X, TWO))


def test_estimators_that_cannot_be_certified_are_refused():
    with pytest.raises(NotFittedError):
        sj.from_function(LogisticRegression())
    with pytest.raises(TypeError, match="several targets"):
        sj.from_function(KNeighborsClassifier().fit(X, np.stack([TWO, THREE], 1)))
    with pytest.raises(ValueError, match="fitted on 3 columns"):
        sj.from_function(LogisticRegression().fit(FRAME, TWO))(X[:, :2])


@pytest.mark.parametrize("inputs", [X, FRAME], ids=["array", "frame"])
@pytest.mark.parametrize(
    ("library", "labels", "options"),
    [
        ("xgboost", TWO, {}),
        ("xgboost", TWO, {"objective": "binary:hinge"}),
        ("xgboost", THREE, {}),
        ("xgboost", THREE, {"objective": "multi:softmax"}),
        ("lightgbm", TWO, {"verbose": -1}),
        ("lightgbm", WORDS, {"verbose": -1}),
    ],
)
def test_boosted_classifiers_and_their_boosters_vote_alike(library, labels, options, inputs):
    module = pytest.importorskip(library)
    kind = module.XGBClassifier if library == "xgboost" else module.LGBMClassifier
    estimator = kind(n_estimators=5, n_jobs=1, **options).fit(inputs, labels)
    booster = estimator.get_booster() if library == "xgboost" else estimator.booster_
    expected = np.searchsorted(estimator.classes_, estimator.predict(inputs))
    assert len(set(expected)) == len(set(labels))
    given = inputs if inputs is X else FRAME[FRAME.columns[::-1]]
    for model in (estimator, booster):
        np.testing.assert_array_equal(sj.from_function(model)(given).argmax(1), expected)
    with pytest.raises(TypeError, match="from_function"):
        sj.predict(KEY, booster, X, NOISE)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_boosted_regressor_is_the_same_model_after_saving(library, tmp_path):
    module = pytest.importorskip(library)
    path = str(tmp_path / "trees.json")
    if library == "xgboost":
        estimator = module.XGBRegressor(n_estimators=5, n_jobs=1).fit(X, X.sum(1))
        booster = estimator.get_booster()
    else:
        estimator = module.LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1).fit(X, X.sum(1))
        booster = estimator.booster_
    booster.save_model(path)
    loaded = sj.from_function(module.Booster(model_file=path))
    for model in (sj.from_function(estimator), loaded):
        np.testing.assert_allclose(model(X), estimator.predict(X), atol=1e-6)
    assert loaded._adapter.digest() == sj.from_function(booster)._adapter.digest()


# The label follows the job, whose categories come in neither sorted order nor that of pandas.
JOBS = np.array([" nurse", " cook", None], object)[THREE]
PEOPLE = pd.DataFrame({"pay": X[:, 1], "job": JOBS, "zone": pd.Categorical(10 * TWO, [10, 0])})


def test_a_pipeline_gets_the_words_that_it_was_fitted_on():
    encoder = make_column_transformer((OneHotEncoder(), ["job", "zone"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(PEOPLE, WORDS)
    with pytest.raises(ValueError, match="`like=` of `from_function`"):
        sj.from_function(pipeline)(PEOPLE)

    model = sj.from_function(pipeline, like=PEOPLE.assign(label=WORDS), independent_rows=True)
    others = PEOPLE[THREE > 0][["zone", "job", "pay"]]  # It has no nurse, and so other codes.
    noise = sj.Gaussian([0.1, 0, 0])
    classes = sj.predict(KEY, model, others, noise, num_samples=100)
    np.testing.assert_array_equal(pipeline.classes_[classes], WORDS[THREE > 0])
    with pytest.raises(ValueError, match="takes no noise"):
        sj.predict(KEY, model, others, NOISE)
    with pytest.raises(ValueError, match="takes no noise"):  # As from inside another function.
        model(np.array([[0, 0.5, 0]]))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_get_the_categories_that_they_were_fitted_on(library):
    module = pytest.importorskip(library)
    frame = PEOPLE.astype({"job": "category"})
    if library == "xgboost":
        estimator = module.XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True)
        booster = estimator.fit(frame, THREE + TWO).get_booster()
    else:
        estimator = module.LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1)
        booster = estimator.fit(frame, THREE + TWO).booster_
    with pytest.raises(ValueError, match="Pass that as `like=`"):
        sj.from_function(booster)
    for model in (estimator, booster):
        found = sj.from_function(model, like=frame)(PEOPLE)
        np.testing.assert_allclose(found, estimator.predict(frame), atol=1e-6)


def test_a_model_of_a_table_s_codes_gives_later_tables_the_same_codes():
    people = PEOPLE.fillna({"job": "clerk"}).assign(label=WORDS)
    table = sj.datasets.read_table(people)
    forest = RandomForestClassifier(5, random_state=0, max_features=None).fit(*table)
    model = sj.from_function(forest, like=table)
    later = sj.datasets.read_table(people[THREE < 2], like=model)
    np.testing.assert_array_equal(later.labels, table.labels[THREE < 2])
    np.testing.assert_array_equal(model(people[THREE < 2]).argmax(1), later.labels)


def test_a_value_without_noise_reaches_the_trees_as_it_is(tmp_path):
    # Of many prices, the trees split at some that occur. Float32 moves those across the split.
    random = np.random.default_rng(0)
    cents = random.integers(0, 600, 3000)
    shops = pd.Categorical(random.choice(["near", "far"], 3000))
    frame = pd.DataFrame({"constant": 0.0, "price": cents / 100, "shop": shops})
    trees = HistGradientBoostingClassifier(max_iter=5).fit(frame, cents // 30 % 2)
    rounded = frame.assign(price=frame["price"].astype(np.float32))
    moved = frame[trees.predict(frame) != trees.predict(rounded)][:3]
    truth = trees.predict(moved)  # The trees ignore the noisy column, so all votes are for these.
    assert len(truth) == 3

    model = sj.from_function(trees, like=frame, independent_rows=True)
    noise = sj.Gaussian([0.1, 0, 0])
    np.testing.assert_array_equal(sj.predict(KEY, model, moved, noise, num_samples=100), truth)
    found = sj.certify_dataset(KEY, model, moved, truth, noise, num_samples=100, progress=False)
    np.testing.assert_array_equal(found.prediction, truth)

    file = tmp_path / "moved.csv"
    moved.assign(label=truth).to_csv(file, index=False)
    table = sj.datasets.read_table(file, like=model)
    found = sj.certify_dataset(KEY, model, *table, noise, num_samples=100, progress=False)
    np.testing.assert_array_equal(found.prediction, truth)
    with pytest.raises(ValueError, match="Pass `like=model`"):
        sj.predict(KEY, model, sj.datasets.read_table(file, classes=["0", "1"]).inputs, noise)


DAYS = np.array([20240101.0, 20240100.0])  # Float32 has only even numbers here.
DATED = np.stack([np.zeros(2), DAYS], axis=1)
CLEAN_DAY = sj.Gaussian([0.1, 0])


def even_or_odd(rows, days=None):
    days = rows[:, 1] if days is None else days
    return np.stack([1 - days % 2, days % 2], axis=1)


def test_a_large_value_without_noise_reaches_a_function_as_it_is():
    model = sj.from_function(even_or_odd)
    median = sj.certify_quantile(KEY, model, DATED, CLEAN_DAY, radius=0.01, num_samples=100)
    np.testing.assert_array_equal(median.lower, [[0, 1], [1, 0]])
    assert sj.predict(KEY, model, X[:2], NOISE, context=DAYS, num_samples=100).tolist() == [1, 0]


def test_a_large_value_without_noise_is_refused_where_it_would_be_rounded():
    model = sj.from_function(even_or_odd, independent_rows=True)

    def wrapped(*arguments):
        return model(*arguments)

    labels = np.array([1, 0])
    table = sj.datasets.read_table(
        pd.DataFrame({"pay": [1, 2], "day": [2e7, 3e7], "label": labels})
    )
    series = sj.from_function(lambda x: even_or_odd(x[:, 0]), independent_rows=True)
    for each, inputs, noise in [
        (wrapped, DATED, CLEAN_DAY),
        (model, table.inputs, CLEAN_DAY),  # It was rounded as it was read.
        (model, DATED, sj.Ablation(0.2)),
        (series, DATED[:, None], CLEAN_DAY),
    ]:
        with pytest.raises(ValueError, match=r"('day'|Feature 1) gets no noise.*float32 rounds"):
            sj.predict(KEY, each, inputs, noise)
        with pytest.raises(ValueError, match="float32 rounds"):
            sj.certify_dataset(KEY, each, inputs, labels, noise, progress=False)

    with pytest.raises(ValueError, match="float32 rounds"):
        sj.certify_top_k(KEY, wrapped, DATED, labels, CLEAN_DAY, k=1)
    with pytest.raises(ValueError, match="float32 rounds"):
        sj.calibrate_sets(KEY, wrapped, DATED, labels, CLEAN_DAY, radius=0, coverage=0.5)
    with pytest.raises(ValueError, match="`context` gets no noise"):
        sj.predict(KEY, wrapped, X[:2], NOISE, context=DAYS)
