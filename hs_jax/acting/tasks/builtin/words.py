"""What the built-in tasks are made of. No word is part of another, so a plain search finds just one."""

# fmt: off
WORDS = (
    "amber", "azure", "basalt", "birch", "bronze", "cedar", "chalk", "clover", "cobalt", "copper", "coral", "crimson",
    "ebony", "fennel", "flint", "garnet", "ginger", "granite", "hazel", "indigo", "ivory", "jasper", "juniper", "khaki",
    "lemon", "lilac", "maple", "marble", "nickel", "nutmeg", "ochre", "olive", "onyx", "pearl", "pewter", "quartz",
    "saffron", "scarlet", "sepia", "silver", "thyme", "topaz", "velvet", "violet", "walnut", "willow", "yarrow", "zinc",
)
KEYS = (
    "badger", "beaver", "bison", "camel", "cobra", "crane", "dingo", "eagle", "falcon", "ferret", "gecko", "heron",
    "hyena", "ibis", "jackal", "koala", "lemur", "llama", "lynx", "moose", "newt", "otter", "panda", "puffin",
    "raven", "salmon", "tapir", "tiger", "viper", "walrus", "wombat", "zebra",
)
STEMS = (
    "agenda", "album", "budget", "census", "chart", "diary", "digest", "draft", "essay", "invoice", "journal", "ledger",
    "letter", "manual", "memo", "menu", "minutes", "outline", "poster", "recipe", "roster", "sketch", "survey",
    "ticket",
)
FOLDERS = ("archive", "backup", "inbox", "misc", "outbox", "private", "shared", "spare")
# fmt: on
