import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import scripted

from vanilla_transformer.text import sentences
from vanilla_transformer.text.sentences import sentence_spans


def sentences_of(line, language=None):
    return [line[start:end] for start, end in sentence_spans(line, language)]


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("A dog runs.", None, ["A dog runs."]),
        ("Dr. Li paid 3.50 today. Why? Go!", "en", ["Dr. Li paid 3.50 today.", "Why?", "Go!"]),
        ("Am 3. Oktober kam er. Sie ging.", "de-AT", ["Am 3. Oktober kam er.", "Sie ging."]),
        ("你好。走吧！好吗？好", "zh", ["你好。", "走吧！", "好吗？", "好"]),
        (
            "Es war Sonntag, 3. November. Gleis 3. Los!",
            "de",
            ["Es war Sonntag, 3. November.", "Gleis 3.", "Los!"],
        ),
        ("你好。走吧！", None, ["你好。", "走吧！"]),
        ("他说：“走吧。好吗？”我们走了。", "zh", ["他说：“走吧。", "好吗？”", "我们走了。"]),
        ('"It rains. We stay." She left.', "en", ['"It rains.', 'We stay."', "She left."]),
        ('"Go!" he said.', "en", ['"Go!" he said.']),
        ("Use System.IO or www.Example.com now.", "en", ["Use System.IO or www.Example.com now."]),
        ("1. Buy milk.", "en", ["Buy milk."]),
        ("42", "en", []),
        ("one\u2028two\x85three\x0cfour", "en", ["one\u2028two\x85three\x0cfour"]),
    ],
)
def test_finds_the_sentences(text, language, expected):
    assert sentences_of(text, language) == expected


# A language, and a text with a bar where each later sentence starts.
HARD_CASES = """\
de Sie feiert ihren 30. Geburtstag im Park.
de Er steht beim 2. Haus.
de Ein 3. Mann kommt. |Er wird 30. |Sie lacht.
de Er wurde 1990 geboren. |Das war 1990. |Dann kam sie.
de Der Hund wiegt ca. 5 kg bzw. etwas mehr, z. B. Sechs.
de Heinrich VIII. war König.
de Prof. Dr. Müller wohnt in der Hauptstr. 5 in St. Gallen.
de Er kam 3. Juni zurück.
de Es kostet 5 Mio. Euro inkl. MwSt. und Versand.
de Sie ist seit 2. Weltkrieg hier.
de Er wohnt in Zimmer 12. |Dort schläft er.
de Es steht 3:2. |Bayern führt.
en A man holds approx. 5 balls.
en See Fig. 3 and No. 5 on p. 12 of vol. 2.
en Mr. J. K. Smith Jr. met Mrs. Lee at 5 p.m. on Monday.
en He lives in the U.S. and works for Acme Inc. in town.
en He was born in the U.S. |He left.
en It weighs 5 lbs. and is 3 ft. long, e.g. This one.
en It is over. |5 men left.
en So do I. |She left.
en We need plan B. |It is late.
en the dog runs. |the cat sleeps.
en Wait... what is it?
en Yahoo! is a company.
en The dept. Head of Mt. Everest est. 1990 came.
fr M. Dupont promène un chien.
fr MM. Dupont et Mme. Martin vont av. Foch, cf. Paris, env. 5 km.
fr Il dit : « Cours ! » et part.
fr « Il pleut. |Je reste. » |Elle part.
fr Il y en a. |Elle part.
es El Sr. García y la Dra. López viven en EE. UU. desde aprox. 1990.
es ¿Vienes? |¡Sí! |Ud. Sabe.
it Il sig. Rossi e il dott. Bianchi, ecc. sono qui.
pt O Sr. Silva mora na Av. Paulista, aprox. 5 km.
nl Dhr. Jansen heeft o.a. een hond, bijv. Max.
tr Ali 3. katta oturuyor.
tr Dr. Ali 2. Dünya Savaşı hakkında yazdı.
ru Собака спит, т. е. отдыхает.
ru А. С. Пушкин жил в г. Москве на ул. Ленина в 1820 г. и позже.
ru Собака спит. |Кот ест.
uk Він живе у м. Києві на вул. Франка.
pl Prof. Nowak mieszka przy ul. Długiej, np. tutaj, ok. 5 km.
cs Přijel 3. června, tj. včera.
fi Hän tuli 3. kesäkuuta.
hu A 3. emeleten lakik.
da Han kom den 3. juni, bl.a. med toget.
sv Han har t.ex. en hund.
ja 「走れ！」と男が言った。
ja 「走れ。止まるな。」と男が言った。|犬が走る。
ja 彼は「本当？」って聞いた。
ja 「走れ！」|「はい。」
ja 犬（大きい。）が走る。
zh “快跑！”他说。
zh 他喊着“快跑！”的时候，我走了。
ko "뛰어!"라고 남자가 말했다. |개가 뛴다.
ko "뛰어!" 하고 남자가 말했다.
th สุนัขวิ่งบนชายหาด |ผู้ชายนั่งบนม้านั่ง
th เขามีสุนัข 3 ตัวอยู่ที่บ้าน
th ดร. สมชายเกิดเมื่อ พ.ศ. 2500 ที่กรุงเทพฯ
km ឆ្កែរត់។ |បុរសអង្គុយ។
my ခွေးပြေးသည်။ |လူထိုင်သည်။
lo ໝາແລ່ນ. |ຜູ້ຊາຍນັ່ງ.
hi कुत्ता दौड़ता है। |डॉ. शर्मा बैठे हैं।
ar الكلب يركض. |هل يجلس؟ |د. أحمد هنا.
ur کتا دوڑتا ہے۔ |آدمی بیٹھا ہے۔
am ውሻው ይሮጣል። |ሰውየው ተቀምጧል።
hy Շունը վազում է։ |Մարդը նստած է։
el Τι κάνεις; |Ο κ. Παπάς τρέχει.
bo ཁྱི་རྒྱུག། |མི་བསྡད།
German Sie kommt am 3. Juni.
deu_Latn Sie kommt am 3. Juni.
deu Sie kommt am 3. Juni.
th เขาบอกกับทุกคนว่า สุนัขวิ่งบนชายหาด และผู้ชายนั่งบนม้านั่ง
""".splitlines()


@pytest.mark.parametrize("case", HARD_CASES)
def test_abbreviations_ordinals_and_quoted_speech_leave_sentences_whole(case):
    language, text = case.split(" ", 1)
    assert sentences_of(text.replace("|", ""), language) == [part.strip() for part in text.split("|")]


@pytest.mark.parametrize(
    ("text", "translations", "expected"),
    [
        ("Hello. Go!", ["你好。", "走！"], "你好。走！"),
        ('Say "hi." Go!', ["说“你好。”", "走！"], "说“你好。”走！"),
        ("Ask Tom. Go!", ["问Tom。", "走！"], "问Tom。走！"),
        ("Hello.\tGo!", ["你好。", "走！"], "你好。\t走！"),
        ("你好。走！", ["Hello.", "Go!"], "Hello. Go!"),
        ("你好。走！", ["안녕.", "가!"], "안녕. 가!"),
        ("Hello.", ["Guten\nTag."], "Guten Tag."),
    ],
)
def test_spacing_follows_the_translation(text, translations, expected):
    answers = iter(translations)
    assert scripted(lambda _: next(answers)).translate([text]) == [expected]


@pytest.mark.parametrize("sentence", ["你好。", "Dr. Li runs home. "])
def test_a_long_line_reaches_the_splitter_in_bounded_windows(sentence, monkeypatch):
    sizes, segment = [], sentencex.segment
    monkeypatch.setattr(
        sentencex, "segment", lambda code, text: sizes.append(len(text)) or segment(code, text)
    )
    assert sentences_of(sentence * 3000) == [sentence.strip()] * 3000
    assert max(sizes) <= sentences.WINDOW + 2 * sentences.MARGIN
    assert sum(sizes) < 2 * 3000 * len(sentence)


FRAGMENTS = [*"aB1 .!?\"'()“”。！你\n\r\t\u2028\x85…", "Dr. ", "Go. "]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join))
def test_every_letter_is_in_a_sentence(text):
    found = sentences_of(text)
    assert all(sentence and sentence == sentence.strip() for sentence in found)
    assert list(filter(str.isalpha, "".join(found))) == list(filter(str.isalpha, text))
