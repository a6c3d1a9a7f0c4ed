"""A random model, and the whole engine that serves it on a CPU."""

import contextlib

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory


def save_model(model_class, folder, heads, layers, vocabulary, **settings):
    """It has DeepSeek-V3's attention widths. Returns the same model in fp32."""
    torch.manual_seed(0)
    config = model_class.config_class(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=192,
        initializer_range=0.06,  # the default leaves attention almost flat
        bos_token_id=None,
        eos_token_id=None,
        **settings,
    )
    model = model_class(config).bfloat16()
    for name, weight in model.named_parameters():
        if name.endswith("indexer.k_norm.weight"):  # else nearly all keys would share a scale
            weight.data.fill_(1.25)
    model.save_pretrained(folder)
    return model_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


@contextlib.contextmanager
def engine(folder, **options):
    defaults = dict(
        attention_backend="MLA_DECODE",
        distributed_executor_backend="uni",
        worker_cls="cpu_worker.Worker",
    )
    llm = vllm.LLM(
        folder,
        **defaults | options,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=384,
        max_num_seqs=3,  # fewer than the prompts, so that prefill and decode share a batch
        kv_cache_memory_bytes=2**24,
        gpu_memory_utilization=0.01,
        compilation_config={"mode": 0, "custom_ops": ["none"]},
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate_and_score(llm, reference, lengths, steps):
    """Generate from random prompts, and have transformers score the same tokens.

    Returns, for each token, the error of its log-probability, and how far it falls short of
    transformers' best.
    """
    generator = torch.Generator().manual_seed(1)
    vocabulary = reference.config.vocab_size
    prompts = [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]
    sampling = [
        vllm.SamplingParams(temperature=0, max_tokens=steps + n, logprobs=0, detokenize=False)
        for n in range(len(prompts))
    ]
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)

    errors, shortfalls = [], []
    for prompt, result in zip(prompts, results, strict=True):
        tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for token, given, expected in zip(tokens, logprobs, logits.log_softmax(1), strict=True):
            errors.append(abs(given[token].logprob - float(expected[token])))
            shortfalls.append(float(expected.max() - expected[token]))
    return errors, shortfalls
