"""A weighted likelihood that leaves a token alone once it is likely enough."""

import math

from areno.plugin import loss


@loss(divisor="tokens", skip_zero_advantages=True)
def confident(batch, enough=0.95):
    is_done = (batch.logprobs > math.log(enough)) & (batch.advantages > 0)
    return -batch.advantages * batch.logprobs * ~is_done, {"done_frac": is_done}
