"""A made-up set of support tickets, for trying language models with no download. The phrases are model-written."""

import pyarrow as pa

from fedsim.common.randomness import stream
from fedsim.data.sheet import Source, make_sheet

_TOPICS = {
    "computing": "laptop, keyboard, monitor, printer, router, mouse, webcam, scanner, server, tablet, modem, "
    "hard drive, docking station, touchpad, graphics card, wifi adapter, desktop computer, memory stick, "
    "ethernet cable, processor, network switch, motherboard, toner cartridge, headset",
    "plumbing": "tap, toilet, sink, drain, shower, water pipe, boiler, radiator, cistern, sewer line, water heater, "
    "faucet, bathtub, urinal, stopcock, gutter, sprinkler, water pump, hose, washbasin, septic tank, water valve, "
    "downpipe, water meter",
    "vehicles": "van, truck, car, lorry, minibus, forklift, motorbike, scooter, trailer, tyre, windscreen, gearbox, "
    "clutch, brake pedal, exhaust, pickup, sedan, tractor, steering wheel, headlight, bumper, handbrake, jeep, coach",
    "medical": "bandage, defibrillator, first aid kit, stretcher, inhaler, syringe, painkiller, thermometer, splint, "
    "antiseptic, wheelchair, crutch, vaccine, insulin, gauze, oxygen mask, stethoscope, aspirin, tourniquet, sling, "
    "antibiotic, eye wash, ointment, blood pressure cuff",
    "payments": "invoice, refund, salary, bonus, receipt, tax return, pension, loan, deposit, credit card, budget, "
    "bank transfer, payslip, cheque, overdraft, mortgage, expense claim, dividend, bill, fee, wage, debit card, "
    "bank statement, insurance premium",
    "food": "sandwich, salad, soup, pizza, pasta, coffee, tea, cake, bread, cheese, yoghurt, fruit, curry, burger, "
    "biscuit, omelette, rice, sushi, muffin, juice, chocolate, sausage, pancake, cereal",
    "furniture": "desk, chair, sofa, bookshelf, cabinet, table, stool, wardrobe, bench, armchair, drawer, cupboard, "
    "couch, dresser, footrest, shelf, sideboard, bed, bookcase, coffee table, recliner, nightstand, ottoman, futon",
    "clothing": "jacket, uniform, shirt, jumper, coat, hat, scarf, apron, tie, skirt, dress, sweater, raincoat, vest, "
    "blouse, cap, hoodie, blazer, cardigan, belt, suit, waistcoat, fleece, polo shirt",
}
_FRAMES = (
    "There is a problem with the {}.",
    "Could someone look at the {}?",
    "I have a question about the {}.",
    "We are still waiting for the {}.",
    "Who is in charge of the {}?",
    "Something is wrong with our {}.",
    "Please call me back about the {}.",
    "The {} was not what we asked for.",
)
_ENDINGS = ("", "", " Thank you.", " Many thanks.", " This is my second message.", " I am in room {}.")
_OFFICES = ("Bergen", "Cork", "Gdansk", "Lyon", "Nairobi", "Osaka", "Quito", "Perth")
_URGENT = ({"computing", "plumbing", "vehicles", "medical"}, {"computing", "plumbing", "payments", "food"})
"""The first four offices follow one rule, and the last four the other. The rules disagree on half of the topics."""
_ROWS_A_TOPIC = 16


def tickets() -> Source:
    rng, rows = stream(0, "tickets"), []
    for index, office in enumerate(_OFFICES):
        for topic, things in list(_TOPICS.items()) * _ROWS_A_TOPIC:
            text = str(rng.choice(_FRAMES)).format(rng.choice(things.split(", ")))
            text += str(rng.choice(_ENDINGS)).format(rng.integers(1, 400))
            rows.append((office, text, "urgent" if topic in _URGENT[index // 4] else "routine"))
    columns = zip(("office", "text", "label"), map(pa.array, zip(*rows, strict=True)), strict=True)
    return Source([make_sheet("tickets", "tickets", columns, len(rows))])
