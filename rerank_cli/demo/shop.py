"""Generates a small shop: products, queries, and judgments that follow a rule with some noise.

Accessories repeat the name of the product that they fit, so BM25 puts them first, as it does in real shops.
"""

import datetime
import random
from typing import Any, NamedTuple

_SHELVES = {
    "Lighting": {"desk lamp": "shade", "floor lamp": "bulb", "reading light": "clip"},
    "Furniture": {
        "office chair": "cushion",
        "coffee table": "cloth",
        "book shelf": "bracket",
        "bar stool": "cover",
    },
    "Kitchen": {"kettle": "filter", "frying pan": "lid", "coffee grinder": "brush", "bread knife": "sheath"},
    "Outdoors": {"tent": "pegs", "backpack": "strap", "water bottle": "cap", "camping stove": "windscreen"},
}
_MAKERS = ("Alder", "Brightwick", "Corvane", "Dunmoor", "Elmsby", "Fenlark", "Garnock", "Hollin")
_COLOURS = ("black", "white", "red", "blue", "green", "grey")
_STYLES = ("compact", "classic", "modern", "lightweight", "large")
_PRAISE = (
    "Easy to clean.",
    "Built to last.",
    "Comes with a two-year guarantee.",
    "Ships in recycled card.",
    "A good gift.",
)

INDEX_SETTINGS = {
    "mappings": {
        "properties": {
            **{name: {"type": "text", "analyzer": "english"} for name in ("title", "description", "shelf")},
            "department": {"type": "keyword"},
            "listed": {"type": "date"},
            "offers": {"type": "nested"},
        }
    }
}


class _Traits(NamedTuple):
    product: str
    maker: str
    colour: str
    style: str


def generate_shop(
    today: datetime.date, seed: int = 0
) -> tuple[list[dict[str, Any]], list[tuple[str, str, int]]]:
    """Return the documents, and the judgments as (query, document id, grade from 0 to 3)."""
    rng = random.Random(seed)
    catalogue: list[tuple[_Traits, dict[str, Any]]] = []
    for department, products in _SHELVES.items():
        for product, accessory in products.items():
            for _ in range(60):
                traits = _Traits(product, *map(rng.choice, (_MAKERS, _COLOURS, _STYLES)))
                document = _document(
                    rng, traits, department, accessory if rng.random() < 0.3 else None, today
                )
                catalogue.append((traits, {"id": f"p{len(catalogue) + 1:04}", **document}))
    judgments = []
    for product in dict.fromkeys(traits.product for traits, _ in catalogue):
        wishes = [(), *((word,) for word in (*_MAKERS, *_COLOURS, *_STYLES))]
        wishes += rng.sample([(style, colour) for style in _STYLES for colour in _COLOURS], 8)
        for words in wishes:
            query, asked = " ".join([*words, product]).lower(), {*words, *product.split()}
            shelf = [item for item in catalogue if item[0].product == product]
            judgments += [
                (query, document["id"], _grade(rng, words, traits, document)) for traits, document in shelf
            ]
            # Search also finds other products that share a word, so the model has to see some of those.
            strays = [
                document
                for traits, document in catalogue
                if traits.product != product and asked & {*traits, *traits.product.split()}
            ]
            judgments += [(query, document["id"], 0) for document in rng.sample(strays, min(len(strays), 15))]
    return [document for _, document in catalogue], judgments


def _document(
    rng: random.Random, traits: _Traits, department: str, accessory: str | None, today: datetime.date
) -> dict[str, Any]:
    product, maker, colour, style = traits
    if accessory:
        title = f"{product.title()} {accessory} for {style} {product}, {colour}"
        description = f"Fits any {maker} {product}."
    else:
        title = f"{maker} {style} {product}, {colour}"
        description = f"A {style} {product} in {colour}. {' '.join(rng.sample(_PRAISE, 2))}"
    n_reviews = int(rng.expovariate(1 / 40))
    return {
        "title": title,
        "description": description,
        "maker": {"name": maker},
        "department": "Accessories" if accessory else department,
        "shelf": "spare parts" if accessory else product,
        "in_stock": rng.random() < 0.85,
        "reviews": {"count": n_reviews, "rating": round(rng.uniform(2.5, 5), 1) if n_reviews else None},
        "offers": [
            {"price": round(rng.uniform(*((3, 15) if accessory else (20, 200))), 2)}
            for _ in range(rng.randint(1, 3))
        ],
        "listed": (today - datetime.timedelta(days=rng.randrange(1500))).isoformat(),
    }


def _grade(rng: random.Random, words: tuple[str, ...], traits: _Traits, document: dict[str, Any]) -> int:
    if document["department"] == "Accessories":
        return int(rng.random() < 0.05)
    fits = all(word in traits for word in words)
    appeal = 0.5 * ((document["reviews"]["rating"] or 3.5) - 3.75) - (not document["in_stock"])
    return min(max(round((2.4 if fits else 0.6) + appeal + rng.gauss(0, 0.4)), 0), 3)
