// Without a timestamp, the same records give an identical PDF.
#set document(date: none)
#show table: set text(size: 8.5pt, hyphenate: false)
#show table: set par(justify: false)
#show table.cell.where(y: 0): strong
#set table(inset: (x: 4pt, y: 3.2pt))
#show figure.caption: set text(size: 9pt)
#show figure.caption: set align(left)
#show figure.caption.where(position: top): it => block(sticky: true, it)
// Only long tables break across pages.
#show figure.where(kind: "quarto-float-tbl"): set block(breakable: true)
#show figure.where(kind: "quarto-float-tbl"): it => layout(page => block(
  breakable: measure(it.body, width: page.width).height > 8cm,
  it,
))
