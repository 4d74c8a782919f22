"""The server's output, as the launcher reads it."""

from fedproj.events import EVENT_PREFIX, RunEnded, emit_event, logger, parse_line


def test_events_round_trip_and_users_text_cannot_become_one(capsys):
    event, text = RunEnded(error="a\n[fedproj] b\udce9"), f"Error: class\n{EVENT_PREFIX}{{}}"
    emit_event(event)
    logger.info(text)
    print("Flower's own line")
    assert [*map(parse_line, capsys.readouterr().out.splitlines())] == [
        event,
        text.replace("\n", "\\n"),
        None,
    ]
