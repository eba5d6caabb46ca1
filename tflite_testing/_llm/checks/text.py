"""Reads the text of a test, and has the default one."""

from dataclasses import dataclass
from pathlib import Path

from tflite_testing._core.errors import RequestError

_MAX_CHARACTERS = 500_000  # Far more than the most steps can use.
_MAX_PROMPTS, _MAX_PROMPT_LENGTH = 3, 200

DEFAULT_TEXT = """\
What is the capital of France?
Write one sentence about the sea.
A small town at the mouth of a river has one bridge, two bakeries and a library that opens at nine. Every morning the \
ferry brings workers from the island, and every evening it takes them home again. When the wind is strong the ferry \
stays in the harbour, so the children who live across the water get a day off school. They have learned to read the \
weather forecast more carefully than their parents do.

To make bread, mix 500 grams of flour with 10 grams of salt, a little yeast and 350 grams of warm water. Leave the \
dough in a covered bowl until it has doubled in size, which takes about two hours. Then shape it, let it rise once \
more, and bake it for 40 minutes in a hot oven. The loaf is done if it sounds hollow when you knock on it.

"Why does ice float?" the girl asked. Her teacher explained that water expands as it freezes, so a block of ice weighs \
less than the same volume of liquid. If that were not so, lakes would freeze from the bottom up, and few fish would \
survive the winter.

The following function adds up the even numbers in a list:

def sum_of_evens(numbers):
    total = 0
    for number in numbers:
        if number % 2 == 0:
            total += number
    return total

A train leaves at 8:15 and travels 120 kilometres at 80 kilometres an hour. The journey takes an hour and a half, so \
the train arrives at 9:45. Please let me know by Friday whether you would like me to book a seat for you.
"""
# Tokenizers differ most on spaces, accents, digits, other scripts and characters that take several tokens.
TOKENIZER_PROBES = (
    "Hello, world!",
    " a leading space, two  spaces and a trailing one ",
    "line one\nline two\n\n\tindented\r\n",
    "Don't split 1234567 or 3.14159 wrongly.",
    "Café naïve Straße e\u0301 \ufb01",
    "日本語のテキスト, русский текст, العربية",
    "🙂👍🏽 x_1 = f(y) -> {z}",
)


@dataclass(frozen=True)
class SampleText:
    """The text to predict, and its name for messages."""

    name: str
    content: str

    @property
    def prompts(self) -> list[str]:
        """The first lines, as questions for a chat."""
        lines = filter(None, map(str.strip, self.content.splitlines()))
        return [line[:_MAX_PROMPT_LENGTH].strip() for line in lines][:_MAX_PROMPTS]


def read_text(path: Path | None) -> SampleText:
    """Returns the start of a text file, or the default text. Raises RequestError unless the file has UTF-8 text."""
    if path is None:
        return SampleText("the default text", DEFAULT_TEXT)
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(_MAX_CHARACTERS)
    except UnicodeDecodeError:
        content = "\0"
    except OSError as error:
        raise RequestError(f"Cannot read the text {path}: {error.strerror}. Check the path.") from None
    if "\0" in content:
        raise RequestError(f"The text {path} is not in UTF-8. Save it as plain text, in that encoding.")
    if not content.strip():
        raise RequestError(f"The text {path} is empty. Write some text like that of your users, or leave it out.")
    return SampleText(str(path), content.strip())
