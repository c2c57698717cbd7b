"""A generated English-Chinese corpus about plans, places, dates and numbers.

English says what happens and then where and when. Chinese says when and where first, so a model has to
learn to reorder: "Anna will sing in the park on Monday." is 安娜星期一要在公园唱歌。
"""

import random
import string

from datasets import Dataset

from vanilla_transformer.errors import UserError

MAX_SIZE = 60_000  # the grammar has about 70,000 sentences

MONTHS = "January February March April May June July August September October November December"
WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
NUMBERS = "two three four five six seven eight nine ten"

PEOPLE = {
    "Anna": "安娜",
    "David": "大卫",
    "Mary": "玛丽",
    "Tom": "汤姆",
    "Lucy": "露西",
    "Peter": "彼得",
    "my mother": "我妈妈",
    "my father": "我爸爸",
    "the teacher": "老师",
    "the doctor": "医生",
}

# Each slot of a pattern is filled with one English phrase and its Chinese translation.
PHRASES = {
    "person": PEOPLE,
    "friend": PEOPLE,
    "city": {
        "Beijing": "北京",
        "Shanghai": "上海",
        "London": "伦敦",
        "Paris": "巴黎",
        "Berlin": "柏林",
        "Tokyo": "东京",
        "Rome": "罗马",
        "Sydney": "悉尼",
    },
    "place": {
        "at home": "在家",
        "at school": "在学校",
        "in the park": "在公园",
        "in the garden": "在花园",
        "at the hotel": "在酒店",
        "at the beach": "在海边",
    },
    "activity": {
        "sing": "唱歌",
        "dance": "跳舞",
        "read": "看书",
        "paint": "画画",
        "rest": "休息",
        "study": "学习",
        "drink tea": "喝茶",
        "play chess": "下棋",
    },
    "vehicle": {"train": "火车", "plane": "飞机", "bus": "大巴", "boat": "船"},
    "day": {"today": "今天", "tonight": "今晚", "tomorrow": "明天", "next week": "下周"}
    | {
        f"on {name}": f"星期{number}" for name, number in zip(WEEKDAYS.split(), "一二三四五六日", strict=True)
    },
    "month": {name: f"{number}月" for number, name in enumerate(MONTHS.split(), start=1)},
    "date": {str(number): f"{number}日" for number in range(1, 29)},
    "number": dict(zip(NUMBERS.split(), "两三四五六七八九十", strict=True)),
    # A Chinese noun is counted with its own measure word, which English does not hint at.
    "things": {
        "books": "本书",
        "tickets": "张票",
        "apples": "个苹果",
        "shirts": "件衬衫",
        "umbrellas": "把伞",
        "pens": "支笔",
    },
}

PATTERNS = [
    ("{person} will {activity} {place} {day}.", "{person}{day}要{place}{activity}。"),
    ("{person} will not {activity} {place} {day}.", "{person}{day}不会{place}{activity}。"),
    ("will {person} {activity} {place} {day}?", "{person}{day}会{place}{activity}吗？"),
    ("{person} wants to {activity} with {friend} {day}.", "{person}{day}想和{friend}一起{activity}。"),
    ("{person} will go to {city} by {vehicle} {day}.", "{person}{day}要坐{vehicle}去{city}。"),
    ("{person} will arrive in {city} on {month} {date}.", "{person}将于{month}{date}到达{city}。"),
    ("{person} bought {number} {things} in {city}.", "{person}在{city}买了{number}{things}。"),
    ("{person} will buy {number} {things} for {friend}.", "{person}要给{friend}买{number}{things}。"),
    ("{person} will meet {friend} in {city} {day}.", "{person}{day}要在{city}和{friend}见面。"),
]


def demo_corpus(size: int, seed: int) -> Dataset:
    """`size` pairs with distinct English sources, each with its only Chinese translation."""
    if not 0 < size <= MAX_SIZE:
        raise UserError(f"The demo grammar cannot make {size} different sentences: ask for 1 to {MAX_SIZE}.")
    chooser = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < size:
        english_pattern, chinese_pattern = chooser.choice(PATTERNS)
        slots = [slot for _, slot, _, _ in string.Formatter().parse(english_pattern) if slot]
        english = {slot: chooser.choice(list(PHRASES[slot])) for slot in slots}
        if english["person"] != english.get("friend"):
            source = english_pattern.format(**english)
            chinese = {slot: PHRASES[slot][phrase] for slot, phrase in english.items()}
            pairs[source[0].upper() + source[1:]] = chinese_pattern.format(**chinese)
    return Dataset.from_dict({"source": list(pairs), "target": list(pairs.values())})
