"""The repository ids and pinned commits of the models that tests and benchmarks download."""

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"
REVISIONS = {
    SMOLLM2_135M: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    SMOLLM2_360M: "a10cc1512eabd3dde888204e902eca88bddb4951",
    SMOLLM2_1_7B: "31b70e2e869a7173562077fd711b654946d38674",
    GPT2: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}
