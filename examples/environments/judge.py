"""An LLM judge. Its argument is the URL of a server, such as a local `areno serve`."""

import json

import openai

VERDICT = {
    "type": "object",
    "properties": {"correct": {"type": "boolean"}},
    "required": ["correct"],
    "additionalProperties": False,
}


class Judge:
    def __init__(self, url):
        self._client = openai.OpenAI(base_url=url, api_key="none")

    def __call__(self, record):
        case = f"Question: {record.prompt}\nRight answer: {record.answer}\nReply: {record.reply}"
        verdict = self._client.chat.completions.create(
            model="any",
            messages=[
                {"role": "user", "content": f"{case}\nIs the reply correct? Answer in JSON."}
            ],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "v", "schema": VERDICT},
            },
            temperature=0,
        )
        return float(json.loads(verdict.choices[0].message.content)["correct"])
