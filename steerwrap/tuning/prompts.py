"""Model-written prompts that lean towards no topic, and plain questions with their answers."""

from typing import Any

from steerwrap.extraction.records import Chat, Text

_OPENINGS = (
    "Last week I noticed|The main problem with|She turned around and|A friend once told me|By the end of the day|"
    "I have always thought|According to the letter,|He stopped to look at|There is a place where|We were talking about|"
    "One thing I learned is|After a while, they|It all started when|My sister wrote about|The next morning,|"
    "People often ask me|What happened next was|Nobody expected that|On the way home,|This is the story of|"
    "When I opened the door,|The most important part|They had been waiting for|In the first chapter,|"
    "I still remember the|Here is what we know:|Years later, he|At first it seemed|The picture showed|"
    "Everyone agreed that|Today I want to describe|Just before noon,"
)
_REQUESTS = (
    "Tell me about something interesting.|Describe a place in a few sentences.|Write the opening of a short story.|"
    "What could I do this weekend?|Write a short note to a friend.|Describe an ordinary day.|"
    "Suggest a subject for an essay.|What is worth learning, and why?|Describe a person you might meet.|"
    "Give me an idea for a gift.|What would make a good film?|Write a few lines for my diary.|"
    "Give me some advice for the year ahead.|Describe a memorable moment.|What should we talk about?|"
    "Write a caption for a photograph."
)
_TRAINING_REQUESTS = (
    "Tell me a story.|Write a short paragraph about anything.|What is on your mind?|"
    "Describe something you find beautiful.|Recommend a book.|How should I spend my evening?|Write a postcard.|"
    "Invent a character.|Give me a topic for a talk.|What makes a day good?|Describe a journey.|"
    "Write the first lines of a letter.|Suggest a new hobby.|Tell me some news.|Describe a scene.|"
    "What should I read about next?"
)
_ANSWERS = {
    "How many legs does a spider have?": "A spider has eight legs.",
    "Who painted the Mona Lisa?": "The Mona Lisa was painted by Leonardo da Vinci.",
    "What is frozen water called?": "Frozen water is called ice.",
    "Which gas do we need to breathe?": "We need to breathe oxygen.",
    "How many days are in a week?": "There are seven days in a week.",
    "Which organ pumps blood?": "The heart pumps blood.",
    "Who developed the theory of relativity?": "Albert Einstein developed the theory of relativity.",
    "What is the opposite of hot?": "The opposite of hot is cold.",
    "What is the capital of Germany?": "The capital of Germany is Berlin.",
    "Which animal gives us wool?": "Sheep give us wool.",
    "What do plants need to make food?": "Plants need sunlight, water and carbon dioxide.",
    "Who wrote Oliver Twist?": "Charles Dickens wrote Oliver Twist.",
    "Which continent is Kenya in?": "Kenya is in Africa.",
    "What is two plus three?": "Two plus three is five.",
    "What is paper made from?": "Paper is made from wood pulp.",
    "Which instrument has black and white keys?": "The piano has black and white keys.",
    "What is the currency of the United States?": "The currency of the United States is the dollar.",
    "Which season follows summer?": "Autumn follows summer.",
    "What does a thermometer measure?": "A thermometer measures temperature.",
    "Where is the Great Wall?": "The Great Wall is in China.",
}
_HELD_OUT_ANSWERS = {  # each ends in the word that matters
    "What is the capital of Spain?": "The capital of Spain is Madrid.",
    "What colour is a ripe banana?": "A ripe banana is yellow.",
    "Which month comes after March?": "The month after March is April.",
    "What do bees make?": "Bees make honey.",
    "Which river flows through London?": "The river in London is the Thames.",
    "Name the highest mountain.": "The highest mountain is Mount Everest.",
    "In which country are the pyramids of Giza?": "The pyramids of Giza are in Egypt.",
    "What is a baby cat called?": "A baby cat is called a kitten.",
    "What is the capital of Greece?": "The capital of Greece is Athens.",
    "Which language is spoken in Mexico?": "The language of Mexico is Spanish.",
    "What do cows drink?": "Cows drink water.",
    "Which is the fastest land animal?": "The fastest land animal is the cheetah.",
}


def answered_questions(*, held_out: bool) -> list[Chat]:
    pairs = (_HELD_OUT_ANSWERS if held_out else _ANSWERS).items()
    return [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]


def open_requests(*, held_out: bool) -> list[Chat]:
    return [[{"role": "user", "content": text}] for text in (_REQUESTS if held_out else _TRAINING_REQUESTS).split("|")]


def neutral_prompts(tokenizer: Any) -> list[Text]:
    """Openings to continue. For a chat model, every other one is a request to answer."""
    prompts: list[Text] = [*_OPENINGS.split("|")]
    if getattr(tokenizer, "chat_template", None):
        prompts[1::2] = open_requests(held_out=True)
    return prompts


def instructed(prompt: Text, instruction: str) -> Text:
    if isinstance(prompt, str):
        return f"{instruction}\n\n{prompt}"
    return [*prompt[:-1], prompt[-1] | {"content": instructed(prompt[-1]["content"], instruction)}]  # type: ignore[list-item]
