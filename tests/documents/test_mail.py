import base64
from email.message import EmailMessage

from tests.documents.files import read, saved
from tieredkv.documents import find


def letter(text, subject="Grüße", **options):
    message = EmailMessage()
    message["Subject"], message["From"], message["Message-ID"] = subject, "Jürgen <j@example.org>", "<1@example.org>"
    message.set_content(text, **options)
    return message


def test_a_message_is_decoded_and_its_attachments_are_named(tmp_path):
    message = letter("Danke für alles.", cte="quoted-printable")
    message.add_alternative("<p>The same again.</p>", subtype="html")
    message.add_attachment(b"%PDF" * 99, "application", "pdf", filename="Prüfung.pdf")
    message.add_attachment("Not the body.", filename="notes.txt")
    message.add_attachment(letter("東京", "Earlier", cte="base64"))
    text, (note,) = read(saved(tmp_path / "a.eml", message.as_bytes()))
    sender = "From: Jürgen <j@example.org>"
    assert text == f"# Grüße\n\n{sender}\n\nDanke für alles.\n\n# Earlier\n\n{sender}\n\n東京\n\n"
    assert note.endswith("left out: Prüfung.pdf, notes.txt")


def test_a_saved_page_is_read_without_its_pictures(tmp_path):
    page = letter("<h2>Цены</h2><script>no()</script><p>Чай</p>", subtype="html", charset="koi8-r", cte="base64")
    page.add_related(b"\x89PNG" * 99, "image", "png")
    text, (note,) = read(saved(tmp_path / "a.mht", page.as_bytes()))
    assert text.endswith("\n\n## Цены\n\nЧай\n\n") and note.endswith("image/png")


def test_wrong_labels_and_raw_headers_are_read(tmp_path):
    text = "Subject: Café\nTo: a@, <\nContent-Type: text/plain; charset={}; format=flowed\n\nIt’s a \ncafé.\n"
    for label, encoding in [
        ("us-ascii", "utf-8"),
        ("iso-8859-1", "cp1252"),
        ("unknown", "cp1252"),
        ("gb2312", "utf-8"),
    ]:
        path = saved(tmp_path / "a.eml", text.format(label).encode(encoding))
        assert read(path)[0] == "# Café\n\nTo: a@, <\n\nIt’s a café.\n\n"


def test_a_character_across_two_encoded_words_and_a_missing_boundary_are_read(tmp_path):
    text = "Subject: Re: =?gb2312?Q?=B1=B1=BE?=\n =?gb2312?Q?=A9=E9F?= x\nContent-Type: multipart/mixed\n\nText."
    assert read(saved(tmp_path / "a.eml", text)) == ("# Re: 北京镕 x\n\nText.\n\n", [])


def test_a_mailbox_numbers_its_messages_and_outlasts_a_bad_one(tmp_path):
    bodies = [b"\nOne.\n\nFrom here on\n>From there\n", b"Content-Transfer-Encoding: base64\n\n", b"\nThree.\n"]
    bodies[1] += base64.encodebytes(bytes(99))
    path = saved(tmp_path / "a.mbox", b"".join(b"From ann Mon Jan 1 2024\nTo: Bo\n%b\n" % body for body in bodies))
    notes = []
    (document,) = find(path, note=notes.append)
    assert [(part.section, part.text) for part in document.parts()] == [
        ("message 1", "To: Bo\n\nOne.\n\nFrom here on\nFrom there\n\n"),
        ("message 2", "To: Bo\n\n"),
        ("message 3", "To: Bo\n\nThree.\n\n"),
    ]
    assert len(notes) == 1 and "binary" in notes[0]
