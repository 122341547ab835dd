"""Each layout of several ranks runs over the null GPU's NCCL, and its ranks' calls match."""

from null_gpu.flags import PAIRS, RL, TWO_STEPS


def test_tensor_parallel_experts_decode_in_graphs(machine, model):
    log = machine("H100", 2).train(f"--ckpt {model('moe')} --algo grpo {RL} --tp-size 2")
    assert len(log.events("replay")) == len(log.events("collective")) == 2


def test_fsdp_with_tensor_parallelism_saves_and_resumes(machine, model):
    gpus, layout = machine("H100", 4), "--world-size 4 --fsdp --tp-size 2"
    flags = f"--ckpt {model('dense')} {RL} {layout} --save-path out --resume"
    assert len(gpus.train(flags).events("replay")) == 4
    assert len(gpus.train(f"{flags} --max-steps 3", steps=[3]).events("collective")) == 4


def test_fsdp_with_context_parallelism_trains_a_recurrent_model(machine, model):
    flags = f"--algo sft {TWO_STEPS} --dataset-path chats.jsonl --world-size 4 --fsdp --cp-size 2"
    log = machine("H100", 4).train(f"--ckpt {model('recurrent')} {flags}")
    assert len(log.events("collective")) == 4


def test_context_parallelism_trains_lora_in_fp16(machine, model):
    flags = f"--algo dpo {PAIRS} --lora-rank 16 --cp-size 2"
    assert len(machine("T4", 2).train(f"--ckpt {model('dense')} {flags}").events("collective")) == 2


def test_fsdp_trains_an_actor_and_a_critic_in_fp16(machine, model):
    flags = f"--algo ppo {RL} --critic-warmup-steps 1 --world-size 2 --fsdp"
    assert len(machine("T4", 2).train(f"--ckpt {model('dense')} {flags}").events("collective")) == 2


def test_one_gpu_samples_while_another_trains(machine, model):
    flags = f"{RL} --world-size 2 --rollout-devices 1 --max-staleness 1"
    log = machine("H100", 2).train(f"--ckpt {model('dense')} {flags}")
    assert len(log.events("replay")) == 1 and len(log.events("collective")) == 2
