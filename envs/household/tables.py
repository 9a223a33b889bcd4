"""What rooms hold, and where things are kept."""

from typing import NamedTuple


class Item(NamedTuple):
    places: list[str]  # where it is found and can be put, the likeliest first
    traits: list[str]


def _items(*rows: tuple[str, str, str]) -> dict[str, Item]:
    return {name: Item(places.split(), traits.split()) for names, places, traits in rows for name in names.split()}


OPENABLE = {"cabinet", "drawer", "fridge", "microwave", "safe"}
LAMP_STANDS = ["desk", "sidetable", "dresser"]

# Receptacle -> the most that a full-size room has. A room always has one of each of the first four.
FURNITURE = {
    "kitchen": {"countertop": 3, "sinkbasin": 1, "fridge": 1, "microwave": 1, "cabinet": 9, "drawer": 5}
    | {"diningtable": 1, "stoveburner": 4, "shelf": 3, "garbagecan": 1, "coffeemachine": 1, "toaster": 1},
    "bathroom": {"countertop": 1, "sinkbasin": 2, "toilet": 1, "garbagecan": 1, "cabinet": 4, "drawer": 4}
    | {"shelf": 3, "bathtubbasin": 1, "towelholder": 1, "cart": 1},
    "bedroom": {"bed": 1, "desk": 2, "sidetable": 2, "drawer": 8, "shelf": 6, "dresser": 1, "garbagecan": 1, "safe": 1},
    "lounge": {"sofa": 1, "coffeetable": 1, "sidetable": 3, "armchair": 2, "drawer": 5, "shelf": 5, "cabinet": 4}
    | {"dresser": 1, "garbagecan": 1, "ottoman": 1},
}

_FOOD = "cleanable heatable coolable"
ITEMS = {
    "kitchen": _items(
        ("apple tomato potato", "countertop diningtable fridge sinkbasin garbagecan microwave", f"{_FOOD} sliceable"),
        ("egg", "fridge countertop sinkbasin diningtable garbagecan microwave", _FOOD),
        ("lettuce", "countertop fridge diningtable sinkbasin garbagecan", "cleanable coolable sliceable"),
        ("bread", "countertop diningtable fridge microwave garbagecan", "heatable coolable sliceable"),
        ("mug", "countertop coffeemachine cabinet sinkbasin shelf diningtable fridge microwave", _FOOD),
        ("cup plate", "cabinet countertop diningtable sinkbasin shelf fridge microwave", _FOOD),
        ("bowl", "cabinet countertop diningtable shelf fridge microwave", "cleanable coolable"),
        ("pan pot", "stoveburner countertop cabinet diningtable sinkbasin fridge", "cleanable coolable"),
        ("fork spoon knife spatula ladle", "countertop drawer diningtable sinkbasin", "cleanable"),
        ("saltshaker peppershaker", "countertop cabinet drawer diningtable shelf", ""),
        ("winebottle", "countertop diningtable fridge cabinet shelf garbagecan", "coolable"),
    ),
    "bathroom": _items(
        ("soapbar", "countertop sinkbasin toilet bathtubbasin cabinet shelf garbagecan drawer cart", "cleanable"),
        ("cloth", "countertop bathtubbasin toilet sinkbasin cabinet shelf drawer cart", "cleanable"),
        ("candle soapbottle tissuebox", "countertop toilet shelf cabinet drawer cart", ""),
        ("spraybottle toiletpaper", "toilet countertop cabinet garbagecan shelf drawer cart", ""),
    ),
    "bedroom": _items(
        ("book laptop cellphone", "bed desk sidetable dresser shelf", ""),
        ("pen pencil cd", "desk sidetable drawer shelf dresser garbagecan", ""),
        ("alarmclock mug bowl", "desk sidetable dresser shelf", ""),
        ("keychain creditcard watch", "sidetable desk drawer dresser shelf safe", ""),
        ("pillow teddybear", "bed", ""),
    ),
    "lounge": _items(
        ("remotecontrol newspaper", "sofa coffeetable armchair sidetable drawer ottoman dresser", ""),
        ("laptop pillow box", "sofa armchair coffeetable ottoman", ""),
        ("vase statue", "shelf coffeetable sidetable dresser cabinet", ""),
        ("keychain creditcard watch", "coffeetable sidetable sofa drawer armchair shelf dresser", ""),
    ),
}

SENTENCES = {
    "place": ["put a {object} in {target}.", "put some {object} on {target}."],
    "look": ["look at {object} under the {target}.", "examine the {object} with the {target}."],
    "clean": ["put a clean {object} in {target}.", "clean some {object} and put it in {target}."],
    "heat": ["put a hot {object} in {target}.", "heat some {object} and put it in {target}."],
    "cool": ["put a cool {object} in {target}.", "cool some {object} and put it in {target}."],
    "two": ["put two {object} in {target}.", "find two {object} and put them in {target}."],
}
