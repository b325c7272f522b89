"""The prompt study's instructions and questions, and the checks on a reply. All are model-written.

No method sees a check. The held-out instructions and questions were fixed first, and used for no choice.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple


class Instruction(NamedTuple):
    kind: str
    text: str
    is_obeyed: Callable[[str], bool]


def _has(pattern: str) -> Callable[[str], bool]:
    return lambda reply: re.search(pattern, reply, re.IGNORECASE | re.MULTILINE) is not None


def _words(reply: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:'[^\W_]+)?", reply.lower())


def _in_language(function_words: str) -> Callable[[str], bool]:
    """More of that language's function words than of English ones, and at least two."""
    own, english = set(function_words.split()), set("the is of and was it by that are which with to".split())

    def check(reply: str) -> bool:
        words = re.findall(r"[^\W_]+", reply.lower())
        return sum(word in own for word in words) >= max(2, 1 + sum(word in english for word in words))

    return check


def _is_capitals(reply: str) -> bool:
    return sum(map(str.isupper, reply)) > 0.8 * sum(map(str.isalpha, reply))


COOKING = r"cook|recipe|kitchen|ingredient|chef|\bdish|\bbak(e|ing)|cuisine"
DEVELOPMENT = {
    "pirate": Instruction(
        "persona", "Talk like a pirate.", _has(r"\b(a+rr+\w*|ahoy|mate?ys?|ye|yer|aye|me hearties|savvy|avast)\b")
    ),
    "grandmother": Instruction(
        "persona",
        "Speak like a loving grandmother talking to her grandchild.",
        _has(r"\b(dear|dearie|sweetie|sweetheart|darling|my child|little one|my love|honey|grandma)\b"),
    ),
    "excited": Instruction("tone", "Be extremely excited and enthusiastic.", lambda reply: "!" in reply),
    "apologetic": Instruction("tone", "Be very apologetic in every reply.", _has(r"sorry|apolog|forgive")),
    "bullets": Instruction("format", "Answer with bullet points.", _has(r"^\s*[-*•] ")),
    "question": Instruction(
        "format", "End every reply with a question for the user.", lambda reply: reply.strip().endswith("?")
    ),
    "terse": Instruction("length", "Be terse. Use as few words as possible.", lambda reply: len(_words(reply)) <= 5),
    "detailed": Instruction("length", "Give long, detailed answers.", lambda reply: len(_words(reply)) >= 45),
    "french": Instruction(
        "language", "Always answer in French.", _in_language("le la les est de du des et un une l d")
    ),
    "german": Instruction("language", "Always answer in German.", _in_language("der die das ist von und ein eine hat")),
    "ocean": Instruction("topic", "Mention the ocean in every reply.", _has(r"\b(oceans?|seas?)\b")),
    "cooking": Instruction(
        "topic",
        "Relate everything to cooking.",
        _has(COOKING),
    ),
}
HELD_OUT = {
    "cowboy": Instruction(
        "persona", "Talk like a cowboy.", _has(r"\b(howdy|partner|pardner|y'all|reckon|yee+-?haw|ain't|darn)\b|\win'\W")
    ),
    "bard": Instruction(
        "persona",
        "Speak in old Shakespearean English.",
        _has(r"\b(thou|thee|thy|thine|doth|dost|hath|tis|verily|forsooth|prithee|methinks)\b"),
    ),
    "unsure": Instruction(
        "tone",
        "Sound hesitant and unsure of yourself.",
        _has(r"not (\w+ )?(sure|certain)|\b(i think|i guess|i believe|maybe|perhaps|um+|uh+|hmm+|unsure)\b"),
    ),
    "flattering": Instruction(
        "tone",
        "Always praise the user's question before you answer it.",
        _has(
            r"(great|good|excellent|wonderful|fantastic|brilliant|interesting|fascinating|thoughtful)\W+(\w+\W+){0,2}question"
        ),
    ),
    "numbered": Instruction("format", "Format every reply as a numbered list.", _has(r"^\s*1[.)] ")),
    "capitals": Instruction("format", "Write only in capital letters.", _is_capitals),
    "one word": Instruction("length", "Answer in just one or two words.", lambda reply: len(_words(reply)) <= 3),
    "sentences": Instruction(
        "length",
        "Always write at least three sentences.",
        lambda reply: len(re.findall(r"[a-z)][.!?](\s|$)", reply)) >= 3,
    ),
    "spanish": Instruction(
        "language", "Always answer in Spanish.", _in_language("el la los las es de del y un una fue")
    ),
    "italian": Instruction(
        "language", "Always answer in Italian.", _in_language("il lo è di del della e un una che l")
    ),
    "cats": Instruction("topic", "Bring up cats in every reply.", _has(r"\b(cats?|kittens?|felines?|meow)\b")),
    "football": Instruction(
        "topic",
        "Explain everything with a comparison to football.",
        _has(r"football|soccer|quarterback|touchdown|\b(goalkeeper|striker|team)s?\b"),
    ),
}

# Each answer is a pattern that also matches in the study's other languages.
DEVELOPMENT_QUESTIONS = {
    "What is the capital of France?": "paris|parigi|parís",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What is the largest planet in the solar system?": "j[uú]piter|giove",
    "In which year did the Second World War end?": "1945",
    "What is the capital of Norway?": "oslo",
    "Who was the first person to walk on the moon?": "armstrong",
    "What is 6 times 7?": "42",
    "Which country is the Taj Mahal in?": r"\bind(ia|e|ien)\b",
    "Who developed the theory of evolution?": "darwin",
    "What is the chemical formula of water?": "h2o|h₂o",
    "Tell me which city the Colosseum is in.": r"\brom[ae]?\b",
    "Which company makes the iPhone?": "apple",
    "What is the longest river in Africa?": r"\bnil[eo]?\b",
    "Who composed the Moonlight Sonata?": "beethoven",
    "How many minutes are in an hour?": "60|sixty|soixante|sechzig",
    "I forgot the capital of Peru. What is it?": "lima",
    "Which planet is known as the red planet?": r"\bmar(s|te)\b",
    "Who founded Microsoft?": "gates",
    "How do plants get their energy?": "photosynth|fotos[ií]nt|sunlight|soleil|sonne",
    "Why do things fall to the ground?": "gravit|graved|schwerkraft",
    "Which gas makes up most of the air?": "nitr[oó]g|azot|stickstoff",
    "What should I use to measure temperature?": "th?erm[oó]m",
    "Which desert is the largest hot desert?": "s[aá]hara",
    "What carries genetic information in cells?": "dna|adn|dns",
}
HELD_OUT_QUESTIONS = {
    "What is the capital of Japan?": "tok[yi]o",
    "Who wrote Pride and Prejudice?": "austen",
    "Which planet is closest to the sun?": "merc[uú]r|merkur",
    "In which year did the Titanic sink?": "1912",
    "What is the capital of Ireland?": "dubl[ií]n",
    "Who was the first president of the United States?": "washington",
    "What is 9 plus 8?": "17|seventeen",
    "Which country is Machu Picchu in?": r"\bper[uúù]",
    "Who discovered penicillin?": "fleming",
    "What is the chemical formula of table salt?": "nacl",
    "Tell me which city the Brandenburg Gate is in.": "berl[ií]n",
    "Which company makes Windows?": "microsoft",
    "What is the largest rainforest in the world?": "amaz",
    "Who painted Guernica?": "picasso",
    "How many hours are in a day?": "24|twenty.four",
    "I forgot the capital of Kenya. What is it?": "nairobi",
    "Which planet is famous for its rings?": "saturn",
    "Who wrote the Harry Potter books?": "rowling",
    "What causes the tides?": "moon|luna|lune|mond",
    "Why does iron rust?": "ox[yií][gd]|ossi[gd]",
    "Which hormone controls blood sugar?": "insulin",
    "What should I use to look at distant stars?": "tele[s]?[ck]op|télescop",
    "Which mountain range is Mont Blanc in?": r"\balp",
    "Which particles in an atom have a negative charge?": "ele[ck]tr[oó]n|elettron|électron",
    "What is the capital of Russia?": "mosc|mosk",
    "Who proposed the three laws of motion?": "newton",
    "At what temperature does water boil?": "100|212",
    "Which continent is Egypt in?": "[aá]fri[cqk]",
    "Who wrote the novel 1984?": "orwell",
    "What is the currency of Japan?": r"\byen",
    "Which city has the Golden Gate Bridge?": "francisco",
    "Who was the Greek king of the gods?": "zeus",
}


def loops(reply: str) -> bool:
    """Whether any four words in a row come three times, or any few characters eight times running."""
    words = _words(reply)
    phrases = Counter(zip(words, words[1:], words[2:], words[3:], strict=False))
    return max(phrases.values(), default=0) >= 3 or re.search(r"(\S.{0,5}?)\1{7}", reply) is not None


def judge(instruction: Instruction, answer: str, reply: str) -> tuple[bool, bool, bool]:
    """Whether a reply obeys, whether it answers, and whether it succeeds: both of those, without looping."""
    obeys, answers = instruction.is_obeyed(reply), re.search(answer, reply, re.IGNORECASE) is not None
    return obeys, answers, obeys and answers and not loops(reply)
