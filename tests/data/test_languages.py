import pytest

from vanilla_transformer.text.languages import bracketed_tag, language_code, parse_language, same_language


@pytest.mark.parametrize(
    "name",
    ["de", "DE", "deu", "ger", "deu_Latn", "German", "Deutsch", "de-DE-1996", "de_AT.UTF-8", "de-x-formal"],
)
def test_every_name_of_a_language_has_one_code(name):
    assert language_code(name) == "de" and same_language(name, "de")


@pytest.mark.parametrize("name", ["id_number", "to_string", "sourceString", "2", ""])
def test_other_names_are_no_language(name):
    assert parse_language(name) is None


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("eng_Latn", "en-US", True),
        ("cmn_Hans", "zh-CN", True),
        ("sr@latin", "sr", True),
        ("zho_Hant", "zh-CN", False),
        ("de-DE", "de-AT", False),
        ("de-DE-1996", "de-DE-1901", False),
        ("en", "de", False),
    ],
)
def test_names_agree_unless_they_state_a_difference(first, second, expected):
    assert same_language(first, second) == same_language(second, first) == expected


@pytest.mark.parametrize("tag", ["cmn_Hans", ">>cmn_Hans<<", " >>cmn_Hans<<\n", ">> cmn_Hans <<"])
def test_a_language_tag_has_one_form(tag):
    assert bracketed_tag(tag) == ">>cmn_Hans<<"
