"""What the sentence splitter gets wrong: stops that end nothing, and endings that it does not know."""

import re
from collections.abc import Iterator

# Short forms that belong to the word after them, whatever that is. Those in small letters may have a capital.
LEADING = {
    "en": "approx ca cf e.g i.e viz vs incl excl esp Mr Mrs Ms Dr Prof Rev Gen Lt Sgt Capt Gov Sen Mt",
    "de": "ca bzw inkl exkl ggf evtl vgl sog zzgl bspw bzgl gem lt geb dr prof hr st nr z.B d.h u.a v.a",
    "fr": "MM mme mmes mlle mlles mgr dr pr st ste av bd env cf p.ex c.-à-d",
    "es": "sr sra srta sres dr dra dña lic ing prof av avda aprox p.ej sto sta",
    "pt": "sr sra srta dr dra prof profa eng av aprox p.ex exmo exma sto sta",
    "it": "sig sig.ra sigg dott dott.ssa prof prof.ssa avv ing geom On ca p.es",
    "nl": "dhr mevr mw dr drs ir mr prof bijv bv ca o.a m.b.t d.w.z i.p.v",
    "sv": "t.ex bl.a d.v.s dvs ca s.k dr prof",
    "da": "f.eks bl.a dvs ca hr dr prof",
    "no": "f.eks bl.a dvs ca hr dr prof",
    "nb": "f.eks bl.a dvs ca hr dr prof",
    "pl": "np tzw tj m.in ul al pl prof dr mgr inż św",
    "cs": "např tzv tj cca ul prof doc ing mgr mudr sv",
    "tr": "dr prof doç sn örn bkz",
    "ru": "ул пр пер им проф акад тов напр св т.е т.к т.н",
    "uk": "вул просп ім проф акад напр св",
    "hi": "डॉ प्रो श्री",
}
# Short forms that can also end a sentence. They do not, when a small letter or a digit follows.
SHORT_FORMS = re.compile(
    "etc|vols?|figs?|chap|sec|para|eds?|est|dept|inc|co|corp|ave|apt|tel|ext|ref|eq|oz|min|max|avg|"
    "jan|feb|apr|aug|sept?|oct|nov|dec|abs|abb|kap|usw|mio|okt|dez|ecc|pag|pág|núm|"
    "ок|стр|рис|см|тыс|руб|коп|гг|др"
)
NUMBERED = {
    "en": "art Art",
    "pl": "ok godz",
    "fr": "janv févr avr juil déc",
}  # words too, unless a number follows

LAST_WORDS = re.compile(r"(?:(\S+) +)?[(\[\"“„«]?(\S+)\.\s*$")
ABBREVIATED = re.compile(r"[^\W\d_]|.+\.[^\W\d_]+|[b-df-hj-np-tv-xz]+")  # a letter, "t.ex", or no vowel
INITIAL = re.compile(r"[^\W\d_\u0e00-\uffff]")  # Chinese and Korean have words of one character
# These write an ordinal number with a stop, and a capital may follow it: "ihr 30. Geburtstag".
BEFORE_ORDINAL = {
    "de": re.compile(
        r".*,|[ai]m|ans|ins|vom|beim|zu[mr]|das|die|de[mnrs]|und|oder|bis|ab|seit|als|jede[mnrs]?|"
        r"(k?ein|[mds]ein|ihr|unser|euer)(e[mnrs]?)?|eure[mnrs]?"
    ),
    "hu": re.compile("az?"),
    "tr": re.compile(".*"),  # a Turkish sentence ends with its verb
}

# Quoted speech that the rest of its sentence follows: 「走れ！」と男が言った。
EMBEDDED_SPEECH = re.compile(
    r'[「『“"][^「『“"」』”]{1,200}[」』”"]'
    r"(?:と(?!ころ|ても|にかく)|って|など|[をのがに、，的]|[\u4e00-\u9fff]{1,12}[说說道问問喊叫答][。，]|"
    r" ?(?:이?라[고며는]|하[고며는]|[고며는] ))"
)
FULL_STOP = re.compile(r"(?<!។ល)[។៕།](?!ល។)[ ។៕།]*")  # of Khmer and Tibetan. ។ល។ means "and so on".

# Thai ends a sentence with a space, but also puts one around numbers, names and the items of a list.
THAI_LETTER = "[\u0e01-\u0e2e\u0e30-\u0e3a\u0e40-\u0e45\u0e47-\u0e4e]"
THAI_GAP = re.compile(rf"(?<={THAI_LETTER}{{10}}) +(?={THAI_LETTER}{{10}})")
THAI_GOES_ON = re.compile("และ|แต่|หรือ|ที่|ซึ่ง|เพราะ|เพื่อ|โดย|จึง|ก็|ว่า|เช่น|ได้แก่|คือ|กับ|ของ|จะ|ได้|รวมทั้ง")
THAI_UNFINISHED = re.compile(r"(?:ว่า|ได้แก่|เช่น|คือ|และ|หรือ|(?:นาย|นาง)\S{2,12}) +$")


def further_endings(line: str) -> Iterator[int]:
    """Where a new sentence starts, in scripts that the splitter passes over."""
    yield from (stop.end() for stop in FULL_STOP.finditer(line) if stop.end() < len(line))
    for gap in THAI_GAP.finditer(line):
        cut = gap.end()
        if not THAI_GOES_ON.match(line, cut) and not THAI_UNFINISHED.search(line, max(0, cut - 20), cut):
            yield cut


def true_endings(line: str, cuts: list[int], language: str) -> list[int]:
    embedded = {
        place
        for speech in EMBEDDED_SPEECH.finditer(line)
        for place in range(speech.start() + 1, speech.end())
    }
    return [cut for cut in cuts if cut not in embedded and not _is_false_ending(line, cut, language)]


def _is_false_ending(line: str, cut: int, language: str) -> bool:
    around = line[cut - 1 : cut + 1]
    if around.isascii() and around.split() == [around]:  # "System.IO"
        return True
    if not (words := LAST_WORDS.search(line[max(0, cut - 40) : cut])):
        return False
    previous, word, following = (words[1] or "").lower(), words[2], line[cut]
    if re.match(THAI_LETTER, word[-1]):  # Thai uses the stop mostly for short forms
        return len(word.rpartition(".")[2]) <= 4 or line[cut - 1] == "."
    if word.isdecimal():
        ordinal = BEFORE_ORDINAL.get(language)
        is_ordinal = ordinal is not None and len(word) <= 3 and bool(ordinal.fullmatch(previous))
        return is_ordinal or (following.islower() and language != "en")
    if {word, word[0].lower() + word[1:]} & set(LEADING.get(language, "").split()):
        return True
    if following.isdecimal() and word in NUMBERED.get(language, "").split():
        return True
    if following.islower() or following.isdecimal():
        return bool(SHORT_FORMS.fullmatch(word.lower()) or ABBREVIATED.fullmatch(word))
    # An initial, as in "M. Dupont". The splitter knows those of English and German.
    return bool(INITIAL.fullmatch(word)) and not word.islower() and language not in ("en", "de")
