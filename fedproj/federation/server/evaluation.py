"""The evaluation at the end of a task: in the clear, as a secure sum, or with differential privacy."""

from flwr.app import ConfigRecord, Message

from fedproj.federation.message_types import EVALUATE
from fedproj.federation.protocol import Reply
from fedproj.federation.protocol.confusion import decode_dense_counts
from fedproj.federation.protocol.messages import encode_reply, encode_tensors
from fedproj.federation.server.secure_sum import Cohort
from fedproj.federation.strategy import Strategy


def evaluate_task(strategy: Strategy) -> None:
    """Have the sites score the task's model, and enter the scores in the results."""
    federation, state, settings = strategy.federation, strategy.federation.state, strategy.settings

    def configure_messages() -> list[Message]:
        return [
            *strategy.configure_evaluate(
                state.current_round, encode_tensors(strategy.model), ConfigRecord(), federation.grid
            )
        ]

    def sum_counts(cohort: Cohort) -> list[Message]:
        """Return each site's reply with its own score. The first also holds the total counts."""
        outgoing = {
            site: each
            for each in configure_messages()
            if (site := federation.get_recipient(each)) in cohort.sites
        }
        total, replies = Cohort(federation, [*outgoing]).sum_replies(EVALUATE, [*outgoing.values()], {})
        counts = decode_dense_counts(total)
        return [
            Message(
                encode_reply(Reply({} if index else counts, reply.examples, metadata=reply.metadata)),
                reply_to=outgoing[site],
            )
            for index, (site, reply) in enumerate(sorted(replies.items()))
        ]

    if settings.epsilon:
        tasks = state.results.tasks
        arguments = {
            "task_sizes": [*map(len, tasks[: state.task + 1])],
            "evaluation_count": len(tasks) - state.run.first_task,
        }
        replies = federation.read_replies(
            federation.exchange_messages(EVALUATE, configure_messages(), lambda site: arguments)
        )
        state.results.add_noisy_evaluation(
            state.task, {site: each.tensors["task_counts"].tolist() for site, each in replies.items()}
        )
    elif settings.secure_aggregation:
        strategy.aggregate_evaluate(state.current_round, Cohort.run_with_retries(federation, sum_counts))
    else:
        strategy.aggregate_evaluate(
            state.current_round, federation.exchange_messages(EVALUATE, configure_messages())
        )
