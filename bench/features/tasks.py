"""Chat requests with real text, for what depends on the words of an answer. A language model wrote the texts."""

from versus.setup import Json

LETTER = """Dear neighbours, the libary on Mill Street will close for repairs on the first Monday of March. The roof has \
leaked since the autumn storms, and the reading room needs a new floor. While the work goes on, you can retrun books at \
the town hall, where a small desk will be open every weekday morning. Fines will not be charged untill we open again. The \
children's story hour moves to the school gym, and the chess club will meet in the back room of the bakery. We expect to \
be finished by the end of May, and we thank you for your patiense."""
CODE = '''def summarize(rows):
    total = 0
    largest = None
    for row in rows:
        if row["status"] != "paid":
            continue
        total += row["amount"]
        if largest is None or row["amount"] > largest["amount"]:
            largest = row
    average = total / len(rows) if rows else 0
    print(f"{len(rows)} invoices, {total:.2f} in all")
    return {"total": total, "average": average, "largest": largest}'''
REPORT = """The survey team reaches the upper valley in the second week of June. They set up camp beside the lake and \
measure the depth of the snow at twelve points along the ridge. The weather is poor for three days, so the drone stays in \
its case. On the fourth day the clouds lift, and the team maps the whole glacier in a single afternoon. They find that the \
ice is forty metres shorter than it was five years earlier."""
STAFF = """Maria Okafor is a senior accountant in the Lisbon office and joined in 2016. Tom Berglund works as a warehouse \
manager in Gothenburg, where he started in 2011. Our newest colleague is Priya Raman, a software engineer who came to the \
Toronto office in 2023."""
ORDER = """Order 48213 was placed by Northwind Garden Supplies, to be delivered to 17 Harbour Road, Falmouth. It has 12 \
steel watering cans at 18 pounds each, 40 packets of tomato seeds at 2 pounds each, and 3 wooden compost bins at 65 pounds \
each. The invoice has not been paid."""


def chat(text: str, max_tokens: int = 256) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


def record(**fields: str | Json) -> Json:
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in fields.items()}
    return {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}


def extraction(text: str, schema: Json) -> Json:
    response_format = {"type": "json_schema", "json_schema": {"name": "facts", "schema": schema}}
    return chat(f"Give the facts of this text as JSON.\n\n{text}") | {"response_format": response_format}


EDITS = [
    chat(f"Correct the spelling mistakes in this letter, and change nothing else.\n\n{LETTER}"),
    chat(f"Rename `rows` to `invoices` and `row` to `invoice`. Reply with the code alone.\n\n```python\n{CODE}\n```"),
    chat(f"Rewrite this paragraph in the past tense.\n\n{REPORT}"),
]
EMPLOYEE = record(full_name="string", job_title="string", office_city="string", year_joined="integer")
ITEM = record(description="string", quantity="integer", unit_price="integer")
EXTRACTIONS = [
    extraction(STAFF, record(employees={"type": "array", "items": EMPLOYEE})),
    extraction(
        ORDER,
        record(
            order_number="integer",
            customer_name="string",
            delivery_address="string",
            line_items={"type": "array", "items": ITEM},
            is_paid="boolean",
        ),
    ),
]
QUESTIONS = [
    "Why is the sky blue?",
    "I have a job interview tomorrow and I am nervous. What should I do tonight?",
    "What is the difference between a list and a tuple in Python?",
]
CHAT = [chat(question, 96) for question in QUESTIONS]
RAMBLES = [
    chat(f"Write a strange poem about {it}.", 256) | {"temperature": 1.5, "ignore_eos": True}
    for it in ("the sea", "a clock", "winter", "an attic")
]
SUBJECTS = ["volcanoes", "jazz", "honey bees", "the Roman Empire", "sourdough", "black holes", "chess", "coral reefs"]
SUBJECTS += ["bicycles", "printing", "tea", "glaciers", "origami", "the immune system", "lighthouses", "inflation"]
