"""The real 1,000 products, against what the original WebShop did with them."""

import functools
import hashlib

import pytest

from opid_envs.bm25 import analyze
from opid_envs.webshop.goals import Goal, category
from opid_envs.webshop.install import title_nouns
from opid_envs.webshop.reward import score, token_set_ratio, type_match
from opid_envs.webshop.shop import SEARCH_BAR

from .helpers import real_suite, vector_file


@pytest.fixture(scope="module")
def recorded():
    return vector_file("webshop.json.xz") or pytest.skip("webshop.json.xz is not in $OPID_VECTORS")


@pytest.fixture(scope="module")
def shop():
    return functools.cache(lambda **options: real_suite("webshop", **options))


@pytest.fixture(scope="module")
def products(shop):
    return [shop().catalogue.product(number) for number in range(len(shop().catalogue))]


def as_goal(goal, products):
    options, number = goal["goal_options"], [product.asin for product in products].index(goal["asin"])
    options = tuple(options.items()) if isinstance(options, dict) else options
    return Goal(number, goal["instruction_text"], goal["attributes"], options, goal["price_upper"])


def as_commands(available):
    return [SEARCH_BAR] * available["has_search_bar"] + [f"click[{name}]" for name in available["clickables"]]


@pytest.mark.vectors
def test_types_are_skill05s_categories():
    cases = vector_file("skill05.json")["webshop_category"]["cases"]
    assert cases and [category(case["instruction"]) for case in cases] == [case["category"] for case in cases]


@pytest.mark.vectors
def test_fuzzy_ratios(recorded):
    assert [[first, second, token_set_ratio(first, second)] for first, second, _ in recorded["fuzzy"]] == recorded[
        "fuzzy"
    ]


@pytest.mark.vectors
@pytest.mark.realdata
class TestRecorded:
    def test_goal_lists(self, recorded, shop, products):
        for case in recorded["goal_lists"]:
            suite = shop(goal_seed=case["seed"])
            texts = [suite.task(str(index)).text for index in range(len(suite.goals))]
            assert len(texts) == case["count"]
            assert hashlib.sha256("\n".join(texts).encode()).hexdigest() == case["sha256_of_instructions"]
            assert suite.goals[: len(case["first"])] == [as_goal(goal, products) for goal in case["first"]]
            prices = {product.asin: price for product, price in zip(products, suite.prices)}
            assert {asin: prices[asin] for asin in case["prices"]} == case["prices"]

    def test_human_goals(self, recorded, shop, products):
        case = recorded["human_goals"]
        assert shop(goals="human", goal_seed=case["seed"]).goals == [as_goal(goal, products) for goal in case["goals"]]

    def test_documents(self, recorded, products):
        assert {product.asin: analyze(product.document) for product in products} == recorded["document_tokens"]

    def test_rankings(self, recorded, shop, products):
        catalogue = shop().catalogue
        for case in recorded["search"]:
            assert analyze(case["query"]) == case["tokens"]
            assert [products[number].asin for number in catalogue.search(case["query"])] == case["asins"]
            scores = [score for _, score in catalogue.index.search(case["query"], 50)]
            assert scores == pytest.approx(case["scores"], abs=1e-3)

    def test_rewards(self, recorded, products):
        by_asin = {product.asin: product for product in products}
        for case in recorded["rewards"]:
            goal, bought = as_goal(case["goal"], products), by_asin[case["asin"]]
            assert type_match(products[goal.product], bought) == case["parts"]["r_type"]
            assert (
                score(goal, products[goal.product], bought, case["options"].values(), case["price"]) == case["reward"]
            )

    def test_episodes(self, recorded, shop, products):
        for case in recorded["episodes"]:
            suite = shop(goal_seed=case["seed"])
            env = suite.open(suite.task(str(case["goal_index"])))
            step = env.reset()
            assert env.goal == as_goal(case["goal"], products)
            assert (step.observation, step.commands) == (case["observation"], as_commands(case["available_actions"]))
            for expected in case["steps"]:
                step = env.step(expected["action"])
                assert (step.score, step.done) == (expected["reward"], expected["done"])
                assert (step.success, step.reward) == ((True, 10) if expected["reward"] == 1 else (False, 0))
                if step.done:
                    assert suite.prices[env.item] == expected["price"]
                else:
                    assert step.observation == expected["observation"]
                    assert step.commands == as_commands(expected["available_actions"])

    def test_parsing(self, recorded, shop):
        for case in recorded["parsing"]:
            assert shop().parse(case["response"], "reasoned") == (case["action"], case["valid"])


@pytest.mark.realdata
def test_default_splits_share_no_product_under_any_seed(shop):
    def products_of(suite):
        return [{suite.goals[int(task.id)].product for task in suite.tasks(split)} for split in suite.splits]

    train, dev, test = products_of(shop())
    assert not (train & dev or train & test or dev & test)
    assert [len(shop().tasks(split)) for split in ("dev", "test")] == [200, 500]
    assert products_of(shop(goal_seed=1000)) == [train, dev, test]
    train, test = products_of(shop(split="paper"))
    assert len(train & test) > 0.8 * len(test)
    assert {int(task.id) for task in shop(split="paper").tasks("test")} == set(range(500))


@pytest.mark.realdata
def test_share_of_goals_that_their_own_product_cannot_meet(shop, products):
    def best(goal):
        target = products[goal.product]
        return score(goal, target, target, [value for _, value in goal.options], shop().prices[goal.product])

    assert sum(best(goal) < 1 for goal in shop().goals) == 458


@pytest.mark.realdata
@pytest.mark.realmodel
def test_spacy_gives_the_imported_nouns(products):
    pytest.importorskip("en_core_web_sm")
    assert title_nouns([product.title for product in products]) == [product.nouns for product in products]
