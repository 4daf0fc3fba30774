-- Fills `::: {generated="FILE"}`. Quarto's own include would look for the file before
-- `hedgelens prepare` has written it, and a cell would cost a kernel.
function Div(div)
  if div.attributes.generated then
    local file <close> = assert(io.open(div.attributes.generated))
    return pandoc.read(file:read("a"), "markdown-implicit_figures").blocks
  end
end

-- Quarto rewrites links to `.qmd` pages in HTML only. `pdf-link-base` is the published URL of this
-- directory. Without it, the PDF's links are relative to the PDF.
function Pandoc(document)
  if not quarto.doc.is_format("typst") then
    return nil
  end
  local base_url = pandoc.utils.stringify(document.meta["pdf-link-base"] or "")
  return document:walk({
    Link = function(link)
      local page, fragment = link.target:match("^([^:#]+)%.qmd(.*)$")
      if page then
        link.target = base_url .. page .. ".html" .. fragment
        return link
      end
    end,
  })
end
