"""Fills a transformers model from a Meta checkpoint, with no converted copy, and generates text.

To try it without Meta's weights, put SmolLM2 into Meta's layout first:

    fastconv convert HuggingFaceTB/SmolLM2-135M /tmp/meta --to meta --tp 3
    fastconv stub /tmp/meta /tmp/stub
    python examples/generate_from_meta.py /tmp/meta /tmp/stub "The capital of France is"
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fastconv


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="the folder with consolidated.00.pth")
    parser.add_argument("config", help="a folder or model id with the Hugging Face config and tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    args = parser.parse_args()

    config = AutoConfig.from_pretrained(args.config)
    with torch.device("meta"):  # Nothing is allocated or initialised; load_into materialises the parameters.
        model = AutoModelForCausalLM.from_config(config)
    fastconv.load_into(model, args.checkpoint, to="hf", config=config.to_dict())

    tokenizer = AutoTokenizer.from_pretrained(args.config)
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    tokens = model.eval().generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
