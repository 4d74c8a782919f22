"""Intercepts that corrupt training replies."""

from flwr.app import Message

from fedproj.federation.protocol import Reply
from fedproj.federation.protocol.messages import encode_reply, read_reply


def corrupt_replies(corrupt, sites=("site-1",)):
    def intercept(request, message, deliver):
        reply = deliver()
        if request.action == "train" and request.site in sites and request.round == 2:
            return corrupt(message, read_reply(reply))
        return reply

    return intercept


def change_head(change):
    def corrupt(message, reply):
        tensors = reply.tensors | {"head.weight": change(reply.tensors["head.weight"])}
        return Message(encode_reply(Reply(tensors, reply.examples)), reply_to=message)

    return corrupt
