"""A chat as training samples, by the tokenizer's own template.

The rule: each assistant turn is trained once, on exactly the tokens that the model will see when it generates that
turn, up to and including the token that stops it. What a template does is learned by rendering it.

    messages.py    checks a chat, and gives its messages one form
    habits.py      finds out how a template writes turns
    dialects.py    finds a form of tool calls in which the template leaves nothing out
    turns.py       writes one turn: its prompt, and its reply
    passages.py    joins the turns that go on from each other
    tokenizing.py  makes a sample of each passage
"""
