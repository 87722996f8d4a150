"""Plain BM25 over chunks of a fixed size, as the peer of our search. It shares no code with it."""

import math
import re
from collections import Counter, defaultdict

import Stemmer

K1, B = 1.2, 0.75
_STEMMER = Stemmer.Stemmer("english")


class BM25:
    def __init__(self, texts, size):
        """Each text is cut into chunks of about `size` characters, at the end of a line or else of a word."""
        pattern = re.compile(rf"(?s).{{1,{size}}}\Z|.{{{size // 2},{size}}}\n|.{{1,{size}}}\s|.{{{size}}}")
        self.chunks = [chunk for text in texts for chunk in pattern.findall(text)]
        counts = [Counter(_words(chunk)) for chunk in self.chunks]
        mean = sum(each.total() for each in counts) / len(counts)
        self._postings = defaultdict(list)
        for number, words in enumerate(counts):
            for word, count in words.items():
                self._postings[word].append((number, count / (count + K1 * (1 - B + B * words.total() / mean))))

    def search(self, question, most_tokens, count_tokens):
        """The best chunks that fit, with neighbours joined."""
        scores = Counter()
        for word in set(_words(question)):
            postings = self._postings.get(word, [])
            rarity = math.log(1 + (len(self.chunks) - len(postings) + 0.5) / (len(postings) + 0.5))
            for number, weight in postings:
                scores[number] += rarity * weight
        taken = set()
        for number, _ in sorted(scores.items(), key=lambda item: (-round(item[1], 9), item[0]))[:100]:
            if (tokens := count_tokens(self.chunks[number])) <= most_tokens:
                taken.add(number)
                most_tokens -= tokens
        return "".join("\0" * (number - 1 not in taken) + self.chunks[number] for number in sorted(taken)).split("\0")


def _words(text):
    return _STEMMER.stemWords(re.findall(r"[^\W_]+", text.lower()))
