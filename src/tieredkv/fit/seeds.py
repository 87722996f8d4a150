"""Openings from which a model writes text to be fitted on: prose, chat and other languages."""

OPENINGS = (
    'The rain had not stopped since Tuesday. "You ought to have written," said Mrs. Hallam, and',
    "Chapter 7\n\nWhen Captain Orlov came down to the quay that morning, he found",
    "In the autumn of 1868 my uncle, a surveyor of some reputation, was sent to",
    "Nobody in the village had seen Tomas leave, and by evening his sister",
    "The city council voted 7 to 2 on Monday to",
    "Quarterly revenue rose 4.2% to $318 million, the company said, as",
    "The Battle of Kessel Ridge was fought on 14 March 1709 between",
    "Mitochondria were first described in the 1850s. In a recent study of 412 patients,",
    "Ingredients\n\n- 250 g of flour\n- 2 eggs\n-",
    "Subject: Re: invoice 20417 and the meeting on Friday\n\nHi Dana,\n\n",
    "This Agreement is made on 3 June 2019 between Norland Freight Ltd and",
    "To install the driver, open a terminal and",
    "Posted by hiker_92 at 10:41\n\nWe took the north trail last weekend, and honestly",
    "Mia: Hey! How did the interview go?\nJon: Better than I feared. They asked about",
    "Sam: Guess what, we adopted a dog last week!\nPriya: No way! What's its name?\nSam:",
    "Customer: My order 55-1093 has not arrived.\nAgent: I am sorry to hear that.",
    '{"id": 1042, "name": "Elise Marchand", "email": "',
    "2024-03-11 08:15:02 INFO worker-3 started job 7731\n2024-03-11 08:15:04",
    "function parseOrder(request) {\n  const",
    "Theorem 2. Let f be a continuous function on [0, 1]. Then",
    "Le 12 mai, Hélène quitta Lyon sans prévenir personne. Dans le train, elle",
    "Die Stadt liegt am Ufer der Elbe und wurde im Jahr 1216 zum ersten Mal",
    "El gobierno anunció ayer en Madrid un plan de 300 millones de euros para",
    "Quando Marco arrivò alla stazione, il treno per Bologna era già",
    "В 1894 году в городе была открыта первая",
    "北京是一座历史悠久的城市，",
)
REQUESTS = (
    "My name is Noor and I live in Leeds with two cats. Plan a three-day trip to Lisbon for me, with times and prices.",
    "Write a short story about a clockmaker and her apprentice.",
    "Write an email to my landlord, Mr. Petrov, about the broken heater in flat 14.",
    "Explain how a hash table works, with an example.",
    "Invent five employees, each with a name, a phone number, a birthday and a hobby.",
    "Raconte-moi l'histoire de la tour Eiffel.",
)
# Things to be remembered, which ordinary text has too few of. They take two words and then a number, a name or words.
NOTES = (
    " Remember that {} {} was {}.",
    " Our {} for {} is now {}.",
    " She wrote down the {} {}: {}.",
    " They named that {} {} {}.",
    " My {} {} has been set to {}.",
    " Its {}, in case of {}, turned out to be {}.",
)
