"""Writes a workbook of made-up messages to a shop, with a column for each field to extract.

python generate.py orders.xlsx [SEED]. It needs `pip install openpyxl`.
"""

import random
import sys

import openpyxl

ITEMS = """kettle lamp blanket toaster mirror backpack umbrella pillow blender helmet candle
keyboard ladder notebook teapot towel bucket speaker cushion tripod""".split()  # noqa: SIM905
CITIES = """Leeds Porto Lyon Graz Turin Ghent Malmo Cork Bergen Krakow Seville Utrecht Basel
Tampere Bremen Brno Split Aarhus Bilbao Riga Gdansk Nantes Bologna Dundee""".split()  # noqa: SIM905
COMPLAINTS = {
    "damaged": ["arrived broken", "came in pieces", "got crushed on the way", "turned up cracked"],
    "late": ["never arrived", "still did not come", "should have come last week", "got delayed"],
    "wrong": ["came in the wrong colour", "came in another size", "did not match the photo"],
}
MESSAGES = [
    "Hello, the {goods} from order {order} {complaint}. I live in {city}.",
    "Order {order} to {city}: the {goods} {complaint}. Please help!",
    "I am writing from {city} because the {goods} I bought {complaint} (ref. {order}).",
    "the {goods} {complaint}... order no {order}, delivery to {city}",
    "We ordered {goods} for our office in {city}, and the parcel {complaint}. It is {order}.",
    "Re {order}. Sorry to bother you, but the {goods} {complaint}. Regards from {city}.",
]


def row(draw: random.Random) -> list[str | int]:
    order, count = draw.randint(10_000, 99_999), draw.randint(2, 12)
    item, city, problem = draw.choice(ITEMS), draw.choice(CITIES), draw.choice([*COMPLAINTS])
    message = draw.choice(MESSAGES).format(
        goods=f"{count} {item}s", order=order, city=city, complaint=draw.choice(COMPLAINTS[problem])
    )
    return [message, order, item, count, city, problem]


if __name__ == "__main__":
    draw = random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    book = openpyxl.Workbook()
    book.active.append(["message", "order", "item", "count", "city", "problem"])
    for _ in range(150):
        book.active.append(row(draw))
    book.save(sys.argv[1])
