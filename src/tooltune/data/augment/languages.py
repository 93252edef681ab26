"""The few words that augmentation writes itself, in the language of a request."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Phrases(NamedTuple):
    refusal: str
    conjunction: str


# Model-written, by ISO 639-1 code.
PHRASES = {
    "ar": Phrases("لا أستطيع فعل ذلك بالأدوات المتاحة لي.", "و"),
    "de": Phrases("Das kann ich mit meinen Werkzeugen nicht erledigen.", "und"),
    "en": Phrases("I can't do that with the tools I have.", "and"),
    "es": Phrases("No puedo hacer eso con las herramientas que tengo.", "y"),
    "fr": Phrases("Je ne peux pas faire cela avec les outils dont je dispose.", "et"),
    "hi": Phrases("मेरे पास उपलब्ध टूल से यह काम नहीं हो सकता।", "और"),
    "id": Phrases("Saya tidak bisa melakukannya dengan alat yang saya miliki.", "dan"),
    "it": Phrases("Non posso farlo con gli strumenti che ho.", "e"),
    "ja": Phrases("今あるツールでは、そのご依頼には対応できません。", "と"),
    "ko": Phrases("지금 있는 도구로는 그 요청을 처리할 수 없습니다.", "및"),
    "nl": Phrases("Dat kan ik niet doen met de hulpmiddelen die ik heb.", "en"),
    "pl": Phrases("Nie mogę tego zrobić za pomocą dostępnych narzędzi.", "i"),
    "pt": Phrases("Não consigo fazer isso com as ferramentas que tenho.", "e"),
    "ru": Phrases("Я не могу сделать это с помощью доступных мне функций.", "и"),
    "tr": Phrases("Elimdeki araçlarla bunu yapamam.", "ve"),
    "uk": Phrases("Я не можу зробити це за допомогою доступних мені функцій.", "і"),
    "vi": Phrases("Tôi không thể làm việc đó với các công cụ hiện có.", "và"),
    "zh": Phrases("我无法用现有的工具完成这个请求。", "和"),
}

# Short requests are often taken for a neighbouring language, so a rare one is not believed.
_LEAST_SHARE = 0.2
_READ_CHARACTERS = 300


def for_requests(requests: Sequence[str]) -> list[Phrases | None]:
    """None for a request whose language is in doubt, or is not listed here."""
    from py3langid import classify

    languages = [classify(request[:_READ_CHARACTERS])[0] for request in requests]
    counts = Counter(languages)
    return [PHRASES.get(code) if counts[code] >= _LEAST_SHARE * len(requests) else None for code in languages]
