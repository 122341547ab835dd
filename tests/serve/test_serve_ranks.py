"""A server on several ranks answers as a server on one does."""

from helpers.marks import also_spawned
from helpers.servers import CITY, HELLO, both_ways, serving


@also_spawned
def test_a_server_on_four_ranks_answers_as_one_does(byte_ckpt):
    def replies(*ranks):
        schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
        with serving(byte_ckpt, ranks=ranks, disable_thinking=True) as client:
            asked = [
                {"n": 3},
                {"response_format": schema},
                {"temperature": 0, "logprobs": True, "top_logprobs": 2},
            ]
            chats = [[HELLO[0] | {"content": f"q{n}"}] for n in range(3)]
            return [
                c.message.content
                for chat, o in zip(chats, asked, strict=True)
                for c in both_ways(client, chat, **o).choices
            ]

    assert replies(4, 2) == replies()
