"""Pairs whose scores travel with an export, so that any machine can check its arithmetic against them."""

_QUERIES = (
    "brass desk lamp",
    "how long should bread dough rise before baking",
    "film about a robot left alone on earth",
    "Vitamin D supplements lower the risk of fractures in older adults.",
    "北京到上海的高铁要多久",
)
_DOCUMENTS = (
    "Brass desk lamp with a green glass shade, 40 cm",
    "Let the dough rise in a warm place for one to two hours, until it has doubled. Shape it, and bake it "
    "after a second rise of about forty minutes.",
    "The Last Caretaker. Centuries after people have left the planet, one small robot goes on sorting "
    "their rubbish, until a ship lands.",
    "We randomly assigned 2,400 adults over 70 to vitamin D or a placebo, and followed them for five years. "
    "Hip fractures were as common in one group as in the other (hazard ratio 0.98; 95% interval 0.81-1.19). "
    "Bone density at the spine rose slightly in those who had been deficient at the start. These findings do "
    "not support routine supplements for healthy older people who live at home.",
    "从北京南站乘坐高铁到上海虹桥站最快约四个半小时。",
    "Oak shelf",
)
PROBES = [(query, document) for query in _QUERIES for document in _DOCUMENTS]

# Other texts than the probes, so that int8 is not checked on what it was fitted to.
CALIBRATION = [
    ("cheap running shoes size 9", "Trail Runner 2, men's waterproof shoe. Now $59.99 (was $80)."),
    ("jazz", "Blue Hour"),
    (
        "Why does the sea look blue?",
        "Water absorbs red light more strongly than blue, so the light that comes back from below "
        "has lost its longer wavelengths. Near a coast, algae and silt can turn it green or brown instead.",
    ),
    (
        "Loss of the p53 gene speeds up tumour growth in mice.",
        "Cells lacking p53 failed to arrest after DNA damage (n = 48, P < 0.01), and its targets "
        "fell by 70%. We conclude that this pathway restrains proliferation in vivo.",
    ),
    (
        "spy thriller 1970s berlin",
        "A retired agent is called back when her former partner vanishes in Vienna.",
    ),
    ("receta de tortilla", "Pela las patatas y fríelas despacio. 明天的天气怎么样。Где ближайшая аптека?"),
]
