from vanilla_transformer import run_demo


def test_the_demo_translates_held_out_sentences_and_writes_a_report(tmp_path, capsys):
    assert run_demo(tmp_path) >= 0.95
    printed = capsys.readouterr().out
    assert "corpus is generated" in printed and "。" in printed
    assert (tmp_path / "report.html").stat().st_size > 10_000
