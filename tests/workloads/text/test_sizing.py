import pytest

import isotrain
from isotrain.engine import feed
from isotrain.workloads.text import workload
from isotrain.workloads.text.sizing import MOST_TOKENS, fitting_tokens


@pytest.mark.parametrize("device_type", MOST_TOKENS)
def test_a_pass_fits_the_free_memory_up_to_the_devices_cap(device_type):
    assert 500 < fitting_tokens(10**6, 1000, device_type) < 1000
    assert fitting_tokens(10**15, 1000, device_type) == MOST_TOKENS[device_type]
    assert fitting_tokens(-(10**9), 1000, device_type) > 0


def test_a_worker_chooses_the_pass_that_the_plan_chose(train, monkeypatch):
    options = train.options("causal-lm", max_steps=1, global_batch_size=24)
    del options["micro_batch_tokens"]
    roomy = isotrain.plan(**options)
    # Leave the activations less than one pass over the whole step needs.
    memory = roomy.peak_bytes + 4 * MOST_TOKENS["cpu"] * 90
    tight = isotrain.plan(**options, device_memory=memory / 2**30)
    assert tight.pass_tokens < roomy.pass_tokens

    built = sum(tight.parts[name] for name in ("runtime", "weights", "gradients"))
    monkeypatch.setattr(workload, "free_memory", lambda _: memory - built)
    passes, plan_step = [], feed.plan_step

    def watched(draw, lengths, *others):
        shares = plan_step(draw, lengths, *others)
        passes.extend(int(lengths[each.places].sum()) for each in shares[0])
        return shares

    monkeypatch.setattr(feed, "plan_step", watched)
    isotrain.train(**options)
    assert max(passes) == tight.pass_tokens
