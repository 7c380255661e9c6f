"""The benchmark of everything must keep up with the exports."""

from pathlib import Path


def test_every_export_and_command_is_timed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    import everything

    assert everything.untimed() == []
    monkeypatch.setattr(everything, "TIMED", [a for a in everything.TIMED if "loo" not in a.names])
    assert everything.untimed() == ["Loo", "loo"]
